package comm

import (
	"context"

	"github.com/shoal/shoal/internal/fault"
)

// Suspend is collective, and frees the queues of the rank's GPU until Resume.
func (c *Comm) Suspend(ctx context.Context) error { return c.setSuspended(ctx, "Suspend", true) }

// Resume is collective, and undoes Suspend.
func (c *Comm) Resume(ctx context.Context) error { return c.setSuspended(ctx, "Resume", false) }

func (c *Comm) setSuspended(ctx context.Context, name string, suspend bool) (failure error) {
	if err := c.ready(ctx); err != nil {
		return err
	}
	r := c.parts
	r.control.Lock()
	defer r.control.Unlock()
	switch was := r.suspended.Load(); {
	case was && suspend:
		failure = fault.Invalidf("the communicator is already suspended; resume it first")
	case !was && !suspend:
		failure = fault.Invalidf("the communicator is not suspended; resume it only after it has been")
	}
	if r.GPU != nil {
		r.GPU.RefuseCalls(true)
		defer func() { r.GPU.RefuseCalls(r.suspended.Load()) }()
		if failure == nil {
			failure = r.GPU.Drain(ctx)
		}
	}
	return r.together(ctx, name, 0, failure, func(ctx context.Context, _ []int) (err error) {
		switch {
		case r.Connections == nil:
		case suspend:
			if err = r.Connections.AwaitEmpty(ctx); err != nil {
				return err
			}
			// Some of the slots may be gone.
			if err = r.Connections.Suspend(ctx); err != nil {
				return r.Monitor.Fail(err)
			}
		default:
			err = r.Connections.Resume(ctx)
		}
		if err == nil {
			r.suspended.Store(suspend)
		}
		return err
	})
}

// GPUMemory divides what a rank has for its kernels.
type GPUMemory struct {
	// Suspendable is what Suspend would free, or has freed. Persistent is the rest.
	Suspendable, Persistent int
	Suspended               bool
}

// GPUMemory involves no other rank.
func (c *Comm) GPUMemory() GPUMemory {
	m := GPUMemory{Persistent: c.parts.gpuBytes(), Suspended: c.parts.suspended.Load()}
	if c.parts.GPU != nil {
		m.Suspendable = c.parts.Connections.SuspendableBytes()
	}
	if !m.Suspended {
		m.Persistent = max(0, m.Persistent-m.Suspendable)
	}
	return m
}
