package comm

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/health"
)

// markPeriod is how often a mark on a stream is looked at while nothing blocks on it.
const markPeriod = 500 * time.Microsecond

// Work is a Handle that any number of goroutines may wait for, as PyTorch's threads do, until one finishes it.
type Work struct {
	// Handle takes the calls before the work is shared, and is not to be used afterwards.
	Handle Handle

	// mu is held for reading while the handle is in use. Finish takes it only after the end.
	mu sync.RWMutex
	// outcome is kept from the first sight of the end, since a later failure or Close says nothing about these calls.
	outcome atomic.Pointer[error]
	watched atomic.Bool
}

// success is the shared outcome of all work that succeeds, which saves an allocation.
var success error

func (w *Work) settle(err error) error {
	outcome := &success
	if err != nil {
		outcome = new(err)
	}
	w.outcome.CompareAndSwap(nil, outcome)
	return *w.outcome.Load()
}

// Ended reports whether Await would return at once.
func (w *Work) Ended() bool {
	if w.outcome.Load() != nil {
		return true
	}
	w.mu.RLock()
	done := w.Handle.Done()
	w.mu.RUnlock()
	if done {
		_, _ = w.Await(context.Background(), time.Time{}) // keeps the outcome
	}
	return done
}

// Await returns the first error of the calls. Unless until is zero, it leaves them alone when that time comes, while
// the end of the context fails the communicator.
func (w *Work) Await(ctx context.Context, until time.Time) (ended bool, first error) {
	w.mu.RLock()
	defer w.mu.RUnlock()
	if outcome := w.outcome.Load(); outcome != nil {
		return true, *outcome
	}
	for _, p := range w.Handle.pending {
		ended, err := p.await(ctx, until)
		if !ended {
			return false, nil
		}
		first = cmp.Or(first, err)
	}
	return true, w.settle(first)
}

func (p *pending) await(ctx context.Context, until time.Time) (ended bool, err error) {
	if p.task != nil {
		return p.comm.parts.Host.Await(ctx, p.task, until)
	}
	engine := p.comm.parts.GPU
	for !until.IsZero() && !engine.Reached(p.mark) && cmp.Or(ctx.Err(), p.comm.Err()) == nil {
		left := time.Until(until)
		if left <= 0 {
			return false, nil
		}
		time.Sleep(health.Idle(ctx, min(left, markPeriod)))
	}
	return true, engine.AwaitEvent(ctx, driver.Event(p.mark))
}

// Finish is Await without a limit, and gives back what the calls held.
func (w *Work) Finish(ctx context.Context) error {
	_, err := w.Await(ctx, time.Time{})
	w.mu.Lock()
	defer w.mu.Unlock()
	_ = w.Handle.Wait(ctx) // err has its outcome
	return err
}

// onHostEnd has a function called, perhaps under an engine's lock, once all calls have ended. It does nothing, and
// reports false, if one of them is on a GPU.
func (w *Work) onHostEnd(ended func()) bool {
	w.mu.RLock()
	defer w.mu.RUnlock()
	calls := w.Handle.pending
	if slices.ContainsFunc(calls, func(p pending) bool { return p.task == nil }) {
		return false
	}
	var left atomic.Int64
	left.Store(int64(len(calls) + 1))
	countDown := func() {
		if left.Add(-1) == 0 {
			ended()
		}
	}
	for _, p := range calls {
		p.comm.parts.Host.OnEnd(p.task, countDown)
	}
	countDown()
	return true
}

// Mark gives the handle the point after the work that is now on a stream.
func (c *Comm) Mark(stream uintptr, handle *Handle) error {
	if err := c.checkOpen(); err != nil {
		return err
	}
	if c.parts.GPU == nil {
		return errNoStreams()
	}
	mark, err := c.parts.GPU.Mark(stream)
	if err == nil {
		handle.addMark(c, mark)
	}
	return err
}
