package comm

import (
	"context"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/reduce"
)

// Alloc is collective. A rank with a bad argument still takes part, so that the others fail too.
func (c *Comm) Alloc(ctx context.Context, t reduce.Type, count int) (Buffer, error) {
	if err := c.ready(ctx); err != nil {
		return Buffer{}, err
	}
	var failure error
	if !fitsMemory(t, count) {
		failure = fault.Invalidf("cannot allocate %d elements of %v; pass an element type and a count that fits memory", count, t)
	}
	region, err := c.parts.Alloc(ctx, count*SizeOf(t), failure)
	if err != nil {
		return Buffer{}, err
	}
	return Buffer{Host: region.Host, Device: region.Device, Count: count, Traits: Traits{t, region.Device != 0, true}}, nil
}

// Register is collective, and opens the caller's GPU memory to the other ranks.
func (c *Comm) Register(ctx context.Context, b Buffer) error { return c.register(ctx, b, false) }

// Register is Comm.Register for the window's memory. It may end when any rank closes the window.
func (w *Window) Register(ctx context.Context) error { return w.comm.register(ctx, w.own, true) }

func (c *Comm) register(ctx context.Context, b Buffer, ofWindow bool) error {
	if err := c.ready(ctx); err != nil {
		return err
	}
	failure := b.check("buffer")
	switch {
	case failure != nil:
	case !b.OnDevice:
		failure = fault.Invalidf("host memory cannot be opened to other ranks after it is allocated; get it from Alloc")
	case c.parts.GPU == nil:
		failure = errNoGPU()
	}
	return c.parts.Register(ctx, b.region(), ofWindow, failure)
}

// Unregister undoes Register on this rank alone.
func (c *Comm) Unregister(ctx context.Context, address uintptr) error {
	return c.parts.Unregister(ctx, address)
}

// Free is collective, and undoes Alloc or Register.
func (c *Comm) Free(ctx context.Context, b Buffer) error {
	if err := c.ready(ctx); err != nil {
		return err
	}
	return c.parts.Free(ctx, b.Pointer())
}
