package gpu

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
)

const (
	// eagerTime is how long a wait polls before it naps.
	eagerTime = time.Millisecond
	// Naps grow with the wait, up to one that keeps a waiter to about 1% of a core.
	maxNap = 25 * time.Millisecond
	// exitTime is how long a failed wait gives the kernels to leave the caller's buffers alone.
	exitTime = time.Second
)

// perThreadStream is the handle that means another stream on each thread.
const perThreadStream = 2

// streams keeps a communicator's kernels in order, whatever streams they are given.
type streams struct {
	// own is for calls that name no stream, and side for transfers that run beside a collective.
	own, side driver.Stream
	// A wait for signals must not hold back a put on another stream, so each has a sequence beside that of other calls.
	calls, puts, waits sequence
	// deliveries copy what the network has brought into windows.
	deliveries sequence
	bridge     driver.Event
	spare      []driver.Event
	created    []driver.Stream
	// sharedContext says that another rank of this process has the same device.
	sharedContext bool
}

// sequence is launches that run one after another. Events of a capture mean nothing outside it, hence two orders.
type sequence struct{ eager, captured order }

func (s *streams) sequences() [4]*sequence {
	return [...]*sequence{&s.calls, &s.puts, &s.waits, &s.deliveries}
}

func (s *streams) events() []*driver.Event {
	events := []*driver.Event{&s.bridge}
	for _, q := range s.sequences() {
		events = append(events, &q.eager.event, &q.captured.event)
	}
	return events
}

// order remembers the latest launch.
type order struct {
	event   driver.Event
	stream  driver.Stream
	capture uint64
	used    bool
	// receipt is nil, or lets a launch say that it has ended, which takes the host less time than an event.
	receipt *receipt
}

// receipt is a word of pinned memory in which kernels count their ends.
type receipt struct {
	word    *atomic.Uint64
	address driver.Ptr
	// due is the count after the latest such kernel. promised says that this ends the launch under way.
	due      uint64
	promised bool
}

func (r *receipt) outstanding() bool { return r != nil && r.word.Load() < r.due }

func (s *streams) createStreams(device driver.Device, sharedContext bool) (err error) {
	s.sharedContext = sharedContext
	for _, stream := range []*driver.Stream{&s.own, &s.side} {
		// Through the default stream, ranks of one context would wait for each other's kernels.
		if *stream, err = device.NewStream(stream != &s.own || sharedContext); err != nil {
			return err
		}
		s.created = append(s.created, *stream)
	}
	for _, event := range s.events() {
		if *event, err = device.NewEvent(false); err != nil {
			return err
		}
	}
	return nil
}

func (s *streams) destroyStreams(device driver.Device) (err error) {
	for _, stream := range s.created {
		err = errors.Join(err, device.DestroyStream(stream))
	}
	for _, event := range s.events() {
		if *event != 0 {
			s.spare = append(s.spare, *event)
		}
	}
	for _, event := range s.spare {
		err = errors.Join(err, device.DestroyEvent(event))
	}
	return err
}

// Stream returns the stream for calls that name none.
func (e *Engine) Stream() driver.Stream { return e.own }

// checkBranching refuses to give a graph two branches while other ranks use the same context. The driver picks a
// queue for the second, and on some replays that is one where a peer's kernel waits for this rank.
func (e *Engine) checkBranching(calls []call.Call, stream driver.Stream) error {
	if !e.sharedContext {
		return nil
	}
	if transfers, collectives := kindsOf(calls); !transfers || !collectives {
		return nil
	}
	if capture, err := e.device.CaptureID(stream); err != nil || capture == 0 {
		return err
	}
	return fault.Invalidf("ranks of one process that share a GPU cannot capture collectives and sends or receives in one group; " +
		"make two groups, or give each rank a process")
}

// begin makes the stream wait for the previous launch. The caller launches, then calls end.
func (e *Engine) begin(stream driver.Stream) (*order, error) { return e.beginIn(&e.calls, stream) }

func (e *Engine) beginIn(q *sequence, stream driver.Stream) (*order, error) {
	capture, err := e.device.CaptureID(stream)
	if err != nil {
		return nil, err
	}
	o, err := e.follow(q, stream, capture)
	o.stream, o.capture = stream, capture
	return o, err
}

// follow makes the stream wait for a sequence's latest launch, without joining the sequence.
func (e *Engine) follow(q *sequence, stream driver.Stream, capture uint64) (o *order, err error) {
	if o = &q.eager; capture != 0 {
		o = &q.captured
	}
	if !o.used || o.capture != capture || o.stream == stream && stream != perThreadStream {
		return o, nil
	}
	if r := o.receipt; r.outstanding() {
		e.args.follow[0] = driver.WordOp{Kind: driver.AwaitWord, Address: r.address, Value: r.due}
		err = e.operateOnWords(e.args.follow[:], stream)
	}
	return o, cmp.Or(err, e.device.Follow(stream, o.event))
}

// end records after every launch, because the stream may be destroyed before the next.
func (e *Engine) end(o *order) error {
	if o.used = true; o.receipt != nil && o.receipt.promised {
		o.receipt.promised = false
		return nil
	}
	return e.device.Record(o.event, o.stream)
}

// chain makes later work on one stream wait for the work so far on another.
func (e *Engine) chain(later, earlier driver.Stream) error {
	if later == earlier {
		return nil
	}
	if err := e.device.Record(e.bridge, earlier); err != nil {
		return err
	}
	return e.device.Follow(later, e.bridge)
}

// Fork makes the engine's own stream follow others, and Join makes them follow it. Between the two,
// calls on Stream run beside whatever else is queued on those others.
func (e *Engine) Fork(streams []driver.Stream) error {
	return e.bridgeAll(streams, func(other driver.Stream) error { return e.chain(e.own, other) })
}

// Join ends a Fork.
func (e *Engine) Join(streams []driver.Stream) error {
	return e.bridgeAll(streams, func(other driver.Stream) error { return e.chain(other, e.own) })
}

func (e *Engine) bridgeAll(streams []driver.Stream, bridge func(driver.Stream) error) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return e.monitor.Err()
	}
	for _, stream := range streams {
		if err := bridge(stream); err != nil {
			return e.monitor.Fail(err)
		}
	}
	return nil
}

// CheckWaitable returns an error for a stream that is being captured.
func (e *Engine) CheckWaitable(stream driver.Stream) error {
	capture, err := e.device.CaptureID(stream)
	if err == nil && capture != 0 {
		return fault.Invalidf("cannot wait for a stream that is being captured; wait after the graph is replayed")
	}
	return err
}

// Mark is a point on a stream. Await must be called on it once.
type Mark driver.Event

// Mark returns the point after the work that is now on a stream.
func (e *Engine) Mark(stream driver.Stream) (Mark, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return 0, e.monitor.Err()
	}
	if err := e.CheckWaitable(stream); err != nil {
		return 0, err
	}
	if len(e.spare) == 0 {
		event, err := e.device.NewEvent(false)
		if err != nil {
			return 0, err
		}
		e.spare = append(e.spare, event)
	}
	event := e.spare[len(e.spare)-1]
	if err := e.device.Record(event, stream); err != nil {
		return 0, err
	}
	e.spare = e.spare[:len(e.spare)-1]
	return Mark(event), nil
}

// Reached reports whether Await would return at once.
func (e *Engine) Reached(mark Mark) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.closed || e.reached(driver.Event(mark), nil)
}

func (e *Engine) reached(event driver.Event, r *receipt) bool {
	done, err := e.device.Done(event)
	if err != nil {
		_ = e.monitor.Fail(err)
	}
	return done && !r.outstanding() || err != nil
}

// Await returns the communicator's error, if it has one, when the mark is reached.
func (e *Engine) Await(ctx context.Context, mark Mark) error {
	err := e.poll(ctx, mark)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		_ = e.device.DestroyEvent(driver.Event(mark)) // err already says that the engine is closed
	} else {
		e.spare = append(e.spare, driver.Event(mark))
	}
	return err
}

func (e *Engine) drained() bool {
	for _, q := range e.sequences() {
		if !e.ended(&q.eager) {
			return false
		}
	}
	return true
}

// ended is Reached for an order's launches. A device that has failed gives no receipt, but its event says so.
func (e *Engine) ended(o *order) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.closed || e.reached(o.event, o.receipt)
}

// Idle reports whether every kernel has finished, apart from replays that have yet to start.
func (e *Engine) Idle() bool {
	if !e.drained() {
		return false
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return true
	}
	waits, _, _ := e.Observe(nil)
	return len(waits) == 0
}

// Settled reports whether no kernel of the communicator can start without another call. The host cannot see whether
// a graph's replay is queued.
func (e *Engine) Settled() bool {
	e.mu.Lock()
	captured := e.calls.captured.used || e.puts.captured.used || e.waits.captured.used
	e.mu.Unlock()
	return !captured && e.drained()
}

// Drain waits for every kernel that was launched outside a graph.
func (e *Engine) Drain(ctx context.Context) (err error) {
	for _, q := range e.sequences() { // after a failure too, since the kernels must leave the caller's memory first
		err = e.pollUntil(ctx, func() bool { return e.ended(&q.eager) })
	}
	return err
}

// AwaitEvent waits for an event of the caller's.
func (e *Engine) AwaitEvent(ctx context.Context, event driver.Event) error {
	return e.poll(ctx, Mark(event))
}

func (e *Engine) poll(ctx context.Context, mark Mark) error {
	return e.pollUntil(ctx, func() bool { return e.Reached(mark) })
}

func (e *Engine) pollUntil(ctx context.Context, reached func() bool) error {
	if _, has := ctx.Deadline(); has {
		e.deadlines.Add(1)
		defer e.deadlines.Add(-1)
	}
	var failedAt time.Time
	nap := time.Duration(0)
	for start := time.Now(); !reached(); {
		if time.Since(start) < eagerTime {
			runtime.Gosched()
			continue
		}
		if cause := ctx.Err(); cause != nil {
			_ = e.monitor.GiveUp(cause)
		}
		if e.monitor.Err() != nil {
			if failedAt.IsZero() {
				failedAt = time.Now()
			} else if time.Since(failedAt) > exitTime {
				break
			}
		}
		nap = min(nap+nap/4+20*time.Microsecond, maxNap)
		time.Sleep(health.Idle(ctx, nap))
	}
	return e.monitor.Err()
}
