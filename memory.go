package shoal

import "context"

// Alloc returns count zeroed elements that the other ranks reach without a copy: on the GPU if the
// communicator has one, and otherwise in host memory. An all-reduce is fastest when all ranks pass
// such buffers, or parts of them. Every rank calls it; counts may differ. The memory is valid until
// Free or Close.
func (c *Comm) Alloc(ctx context.Context, t Type, count int) (Buffer, error) {
	if err := c.ready(ctx); err != nil {
		return Buffer{}, err
	}
	var failure error
	if !t.valid() || count < 0 || count > maxBytes/t.Size() {
		failure = invalidf("cannot allocate %d elements of %v; pass an element type and a count that fits memory", count, t)
	}
	region, err := c.core.Alloc(ctx, count*t.Size(), failure)
	if err != nil {
		return Buffer{}, public(err)
	}
	return Buffer{host: region.Host, device: region.Device, count: count, traits: traits{t, region.Device != 0, true}}, nil
}

// Register gives the caller's own GPU memory the speed of Alloc's. Every rank calls it. The memory must
// lie in one allocation, and stay allocated until Free or Close.
func (c *Comm) Register(ctx context.Context, b Buffer) error {
	if err := c.ready(ctx); err != nil {
		return err
	}
	failure := b.check("buffer")
	switch {
	case failure != nil:
	case !b.onDevice:
		failure = invalidf("host memory cannot be opened to other ranks after it is allocated; get it from Alloc")
	case c.core.GPU == nil:
		failure = errNoGPU()
	}
	return public(c.core.Register(ctx, b.region(), failure))
}

// Free undoes Alloc or Register, after waiting for earlier calls. Every rank calls it, with its buffer
// from the same call. Graphs that use the buffer must not be running, or be replayed again.
func (c *Comm) Free(ctx context.Context, b Buffer) error {
	if err := c.ready(ctx); err != nil {
		return err
	}
	return public(c.core.Free(ctx, b.Pointer()))
}

func errNoGPU() error {
	return invalidf("the buffer is on a GPU, but the communicator has none; make it with OnGPU")
}
