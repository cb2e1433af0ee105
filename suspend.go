package shoal

import "context"

// Suspend waits for all work on the rank's GPU, and then frees its queues and the buffers of its [Experts], which are most
// of [Stats.ScratchBytes]. Every rank calls it. Until Resume, calls on GPU memory fail with [ErrInvalid], and graphs that
// hold the communicator's calls must not be replayed. Calls on host memory, and the caller's buffers, are not affected.
// If those queues hold a send that is not yet received, all ranks get [ErrInvalid], and nothing changes.
func (c *Comm) Suspend(ctx context.Context) error { return publicUnder(ctx, c.inner().Suspend(ctx)) }

// Resume makes them again, after which graphs from before Suspend replay. Every rank calls it. If a GPU has no room,
// all ranks get an error that names its rank and stay suspended, so they can free memory and call again.
func (c *Comm) Resume(ctx context.Context) error { return publicUnder(ctx, c.inner().Resume(ctx)) }
