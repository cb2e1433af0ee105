package comm

import (
	"cmp"
	"context"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/engine/host"
)

// Handle stands for calls that have started, on any communicators. The zero Handle is empty, as is one that has
// been waited for. It is for one goroutine at a time.
type Handle struct{ pending []pending }

// pending is a task on the host, or else a mark on a stream.
type pending struct {
	comm *Comm
	task *host.Task
	mark gpu.Mark
}

// submitAll starts the calls of a group on the host, and reports whether all have ended already.
func (h *Handle) submitAll(ctx context.Context, c *Comm, calls []call.Call, waits bool) (ended bool) {
	return len(calls) == 0 || c.parts.Host.SubmitAll(ctx, calls, waits, func(task *host.Task) {
		h.pending = append(h.pending, pending{comm: c, task: task})
	})
}

// start starts a lone call on the host, which advances without a waiter.
func (h *Handle) start(ctx context.Context, c *Comm, checked *call.Call) {
	if task := c.parts.Host.Start(ctx, checked); task != nil {
		h.pending = append(h.pending, pending{comm: c, task: task})
	}
}

// Empty reports whether the handle stands for no call, as when its calls ended as soon as they were started.
func (h *Handle) Empty() bool { return len(h.pending) == 0 }

func (h *Handle) addMark(c *Comm, mark gpu.Mark) {
	h.pending = append(h.pending, pending{comm: c, mark: mark})
}

// Wait returns when all the calls have ended, with the first error.
func (h *Handle) Wait(ctx context.Context) error {
	if err := checkNotNil(ctx); err != nil {
		return err
	}
	var first error
	for _, p := range h.pending {
		if p.task != nil {
			first = cmp.Or(first, p.comm.parts.Host.Wait(ctx, p.task))
		} else {
			first = cmp.Or(first, p.comm.parts.GPU.Await(ctx, p.mark))
		}
	}
	clear(h.pending)
	h.pending = h.pending[:0]
	return first
}

// Done reports whether Wait would return at once.
func (h *Handle) Done() bool {
	for _, p := range h.pending {
		if p.task != nil && !p.comm.parts.Host.Done(p.task) || p.task == nil && !p.comm.parts.GPU.Reached(p.mark) {
			return false
		}
	}
	return true
}
