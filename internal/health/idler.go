package health

import (
	"context"
	"time"
)

// Idler is a context whose owner has work to do on the waiting thread, such as advancing MPI's own traffic.
type Idler interface {
	// Idle is called without any lock, and returns the longest that the waiter may then sleep.
	Idle() time.Duration
}

// Idle lets the context's owner work, if it is an Idler, and shortens a nap to suit it.
func Idle(ctx context.Context, nap time.Duration) time.Duration {
	if idler, ok := ctx.(Idler); ok {
		return min(nap, idler.Idle())
	}
	return nap
}
