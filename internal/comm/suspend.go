package comm

import (
	"context"
	"errors"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/fault"
)

// Suspend is collective, and frees the queues of the rank's GPU, and the buffers of its experts, until Resume.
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
			err = r.suspendGPU(ctx)
		default:
			err = r.resumeGPU(ctx)
		}
		if err == nil {
			r.suspended.Store(suspend)
		}
		return err
	})
}

// suspendGPU fails the communicator for any error, since some of the memory may be gone.
func (r *Rank) suspendGPU(ctx context.Context) error {
	err := r.Connections.Suspend(ctx)
	if err == nil {
		err = r.inTurn(ctx, r.experts(), unmapExperts, suspendExperts)
	}
	if err != nil {
		return r.Monitor.Fail(err)
	}
	return nil
}

// resumeGPU leaves everything suspended if some rank has no room.
func (r *Rank) resumeGPU(ctx context.Context) error {
	if err := r.Connections.Resume(ctx); err != nil {
		return err
	}
	// A rank offers the region of one set at a time.
	for _, x := range r.experts() {
		allocate, connect := func(x *Experts) error { return x.gpu.Allocate() }, func(x *Experts) error { return x.mapPeers(ctx) }
		if err := r.inTurn(ctx, []*Experts{x}, allocate, connect); err != nil {
			return errors.Join(err, r.suspendGPU(ctx))
		}
	}
	return nil
}

func unmapExperts(x *Experts) error   { return x.gpu.UnmapPeers() }
func suspendExperts(x *Experts) error { return x.gpu.Suspend() }

// inTurn is collective, and has all ranks end each step on the sets that lie on their GPUs before any starts the next.
func (r *Rank) inTurn(ctx context.Context, sets []*Experts, steps ...func(*Experts) error) error {
	for _, step := range steps {
		var failure error
		for _, x := range sets {
			if x.gpu != nil {
				x.mu.Lock()
				failure = errors.Join(failure, step(x))
				x.mu.Unlock()
			}
		}
		if err := agree.Succeeded(ctx, r.Group, failure); err != nil {
			return err
		}
	}
	return nil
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
	for _, x := range c.parts.experts() {
		if x.gpu != nil {
			m.Suspendable += x.gpu.SuspendableBytes()
		}
	}
	if !m.Suspended {
		m.Persistent = max(0, m.Persistent-m.Suspendable)
	}
	return m
}
