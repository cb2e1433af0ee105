package gpu

import (
	"context"
	"errors"
	"runtime"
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
	own, side       driver.Stream
	eager, captured order
	bridge          driver.Event
	spare           []driver.Event
	created         []driver.Stream
	// sharedContext says that another rank of this process has the same device.
	sharedContext bool
}

// order remembers the latest launch. Events of a capture mean nothing outside it, hence two.
type order struct {
	event   driver.Event
	stream  driver.Stream
	capture uint64
	used    bool
}

func (s *streams) createStreams(device driver.Device, sharedContext bool) (err error) {
	s.sharedContext = sharedContext
	for _, stream := range []*driver.Stream{&s.own, &s.side} {
		// Through the default stream, ranks of one context would wait for each other's kernels.
		if *stream, err = device.NewStream(stream != &s.own || sharedContext); err != nil {
			return err
		}
		s.created = append(s.created, *stream)
	}
	for _, event := range []*driver.Event{&s.eager.event, &s.captured.event, &s.bridge} {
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
	for _, event := range append(s.spare, s.eager.event, s.captured.event, s.bridge) {
		if event != 0 {
			err = errors.Join(err, device.DestroyEvent(event))
		}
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
func (e *Engine) begin(stream driver.Stream) (*order, error) {
	capture, err := e.device.CaptureID(stream)
	if err != nil {
		return nil, err
	}
	o := &e.eager
	if capture != 0 {
		o = &e.captured
	}
	if o.used && o.capture == capture && (o.stream != stream || stream == perThreadStream) {
		err = e.device.Follow(stream, o.event)
	}
	o.stream, o.capture = stream, capture
	return o, err
}

// end records after every launch, because the stream may be destroyed before the next.
func (e *Engine) end(o *order) error {
	o.used = true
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
	if e.closed {
		return true
	}
	done, err := e.device.Done(driver.Event(mark))
	if err != nil {
		_ = e.monitor.Fail(err)
	}
	return done || err != nil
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

// Idle reports whether every kernel has finished, apart from replays that have yet to start.
func (e *Engine) Idle() bool {
	if !e.Reached(Mark(e.eager.event)) {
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
	captured := e.captured.used
	e.mu.Unlock()
	return !captured && e.Reached(Mark(e.eager.event))
}

// Drain waits for every kernel that was launched outside a graph.
func (e *Engine) Drain(ctx context.Context) error { return e.poll(ctx, Mark(e.eager.event)) }

// AwaitEvent waits for an event of the caller's.
func (e *Engine) AwaitEvent(ctx context.Context, event driver.Event) error {
	return e.poll(ctx, Mark(event))
}

func (e *Engine) poll(ctx context.Context, mark Mark) error {
	if _, has := ctx.Deadline(); has {
		e.deadlines.Add(1)
		defer e.deadlines.Add(-1)
	}
	var failedAt time.Time
	nap := time.Duration(0)
	for start := time.Now(); !e.Reached(mark); {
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
