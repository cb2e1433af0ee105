// Package host runs plans on host memory.
//
// Calls become tasks in first-in, first-out queues: one for collectives, and one for each peer and
// direction. Tagged sends and receives go to a matcher instead. Every goroutine that waits advances all of them, so
// no order of waiting can deadlock.
package host

import (
	"context"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
	"github.com/shoal/shoal/internal/transport/shm"
)

const (
	// Workers is how many channels of a plan run side by side, each on links of its own.
	Workers = 4
	// Channels is how many links the engine uses to each peer. The last carries sends.
	Channels        = Workers + 1
	transferChannel = Workers
)

// Options describes a rank to its engine.
type Options struct {
	Rank, Size int
	Transport  transport.Transport
	Monitor    *health.Monitor
	// SliceBytes is the most data in one message, by protocol. It is the same on every rank.
	SliceBytes [plan.NumProtocols]int
	// OneHost says that every link is shared memory.
	OneHost bool
	// AmongKernels says that some peers make the same calls on a GPU, so that they are compared with those.
	AmongKernels bool
	// Oversubscribed says that ranks outnumber processors, so that spinning would only delay a peer.
	Oversubscribed bool
	// SharesCPU marks the ranks that may run on one of this rank's processors.
	SharesCPU []bool
	// SharedProcess says that other ranks are goroutines of this process.
	SharedProcess bool
}

// Engine is one rank's host engine. It is safe for concurrent use.
type Engine struct {
	Options

	// direct holds the links of the fused paths by rank, with nil for this one. Without it there are none.
	direct []*shm.Link
	// multicast is nil where there are no such queues.
	multicast *shm.Multicast

	mu          sync.Mutex
	short       shortRun
	collectives queue
	transfers   map[int]*queue // by 2*peer + direction
	active      []*queue
	matcher     matcher
	oneSided    oneSided
	spare       *Task
	windows     call.Windows
	mover       mover
	normaliser  reduce.Normaliser
	coder       *coder   // nil until a call is compressed
	traffic     []uint64 // bytes sent, by peer
	// moved counts work done, which tells a waiter whether polling is paying.
	moved uint64
	// idlers counts the goroutines that wait without the lock.
	idlers    int
	withdrawn bool
	// wary says that yielding has proved costly, so waits spin for longer first.
	wary bool

	calls     [2]uint64 // collectives, transfers
	past      uint64    // see seal
	recorders [2]health.FlightRecorder
	meter     meter
	history   *health.History // nil for a lone rank

	background background
}

// New returns an engine that is ready for calls.
func New(options Options) *Engine {
	e := &Engine{Options: options, transfers: map[int]*queue{}, traffic: make([]uint64, options.Size)}
	e.calls = [2]uint64{call.FirstCount, call.FirstCount}
	e.matcher.engine = e
	if e.Size > 1 {
		e.history = new(health.History)
	}
	if e.OneHost && e.Size > 1 {
		e.direct = make([]*shm.Link, e.Size)
		for peer := range e.direct {
			if peer != e.Rank {
				e.direct[peer] = e.Transport.Link(peer, 0).(*shm.Link)
			}
		}
		e.short.init(e)
		e.multicast = e.short.transport.Multicast()
	}
	return e
}

// Run makes a call and waits for it. Given a request, it may remember the call for Repeat.
func (e *Engine) Run(ctx context.Context, c *call.Call, r Request) error {
	e.mu.Lock()
	if e.transferBriefly(c, true) {
		e.release(nil)
		return nil
	}
	if !e.isShort(c) {
		return e.await(ctx, e.submit(ctx, c))
	}
	p := &e.short.once
	if r != (Request{}) {
		p = &e.short.known[r.index()]
	}
	e.prepare(p, c, r)
	if t := e.runShort(ctx, p, c.Dst.Host, c.Src.Host); t != nil {
		return e.Wait(ctx, t)
	}
	return nil
}

// Start is SubmitAll and Detach for a lone call. A short one gets a few microseconds to end at once, which is less than
// waking a goroutine takes, and then has no task.
func (e *Engine) Start(ctx context.Context, c *call.Call) (t *Task) {
	e.mu.Lock()
	if e.isShort(c) && !e.Oversubscribed && !e.SharedProcess {
		e.prepare(&e.short.once, c, Request{})
		t = e.runShort(ctx, &e.short.once, c.Dst.Host, c.Src.Host)
	} else {
		t = e.release(e.submit(ctx, c))
	}
	if t != nil && !e.Done(t) {
		e.Detach()
	}
	return t
}

// release gives up the lock after a task has been queued.
func (e *Engine) release(t *Task) *Task {
	if e.Monitor.Err() == nil {
		e.wakeWaiters() // the goroutine that is to advance it may be asleep over another task
	}
	e.mu.Unlock()
	return t
}

// Await is Wait for any number of goroutines, and does not replace it. Unless until is zero, it leaves the task alone
// when that time comes.
func (e *Engine) Await(ctx context.Context, t *Task, until time.Time) (ended bool, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	err = e.drive(ctx, t, until)
	return t.done || err != nil, err
}

// OnEnd has a function called, with the engine's lock, as soon as Wait would return at once. The task must advance
// without a waiter.
func (e *Engine) OnEnd(t *Task, ended func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if t.onEnd = ended; t.done {
		t.announceEnd()
	} else if e.Monitor.Err() != nil {
		e.withdraw()
	}
}

// Wait returns when the task is complete or the communicator has failed.
func (e *Engine) Wait(ctx context.Context, t *Task) error {
	e.mu.Lock()
	return e.await(ctx, t)
}

// Done reports whether Wait would return at once.
func (e *Engine) Done(t *Task) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return t.done || e.Monitor.Err() != nil
}

// OpenWindow lets collectives use a window. Every rank opens the same windows between the same calls.
func (e *Engine) OpenWindow(window *call.Window) (index int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	clear(e.short.known[:]) // the windows decide which form some calls take
	return e.windows.Add(window)
}

// CloseWindow undoes OpenWindow.
func (e *Engine) CloseWindow(index int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	clear(e.short.known[:])
	e.windows.Remove(index)
}

// AddTraffic adds the bytes that have gone to each peer.
func (e *Engine) AddTraffic(byPeer []uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for peer, bytes := range e.traffic {
		byPeer[peer] += bytes
	}
}

// Close returns when nothing uses the transport or a caller's buffer. The monitor must have
// been stopped.
func (e *Engine) Close() {
	e.background.stop()
	for {
		e.mu.Lock()
		e.withdraw()
		idlers := e.idlers
		e.mu.Unlock()
		if idlers == 0 {
			return
		}
		e.Transport.Interrupt()
		yieldGoroutine()
	}
}

// Observe implements health.Engine.
func (e *Engine) Observe(waits []health.Wait) ([]health.Wait, uint64, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, q := range e.active {
		waits = q.head.appendWaits(waits)
	}
	return e.matcher.appendWaits(waits), e.calls[0], nil
}

// Busy reports whether Observe would hold up a call that is working or spinning.
func (e *Engine) Busy() bool {
	free := e.mu.TryLock()
	if free {
		e.mu.Unlock()
	}
	return !free
}

// Recent implements health.Engine.
func (e *Engine) Recent(calls *health.Calls) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for recorder, track := range e.tracks() {
		calls[track] = e.recent(recorder, calls[track])
	}
}

// tracks names the engine's collectives and transfers to the monitor.
func (e *Engine) tracks() [2]health.Track {
	if e.AmongKernels {
		return [2]health.Track{health.DeviceCollectives, health.DeviceTransfers}
	}
	return [2]health.Track{health.HostCollectives, health.HostTransfers}
}

// Recall returns a collective that may have left the flight recorder.
func (e *Engine) Recall(number uint64) (health.Entry, bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.history.Find(number, e.calls[0])
}

// Halt implements health.Engine.
func (e *Engine) Halt() { e.Transport.Interrupt() }
