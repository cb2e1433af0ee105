package shoal

import (
	"context"

	"github.com/shoal/shoal/internal/comm"
)

// Handle stands for calls that were started with [Async] or [Group.Start]; any number of them, on any
// communicators. The zero Handle is empty and ready, as is one that has been waited for. It is for one
// goroutine at a time.
type Handle struct{ core comm.Handle }

func (h *Handle) inner() *comm.Handle {
	if h == nil {
		return nil
	}
	return &h.core
}

// Wait returns when all the calls have ended, with the first error. If the context ends first, their communicators fail,
// which ends the calls, though a kernel that is queued behind other work may still start later. To check without waiting,
// use Done.
func (h *Handle) Wait(ctx context.Context) error { return publicUnder(ctx, h.core.Wait(ctx)) }

// Done reports whether Wait would return at once.
func (h *Handle) Done() bool { return h.core.Done() }
