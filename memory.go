package shoal

import (
	"context"

	"github.com/shoal/shoal/internal/reduce"
)

// Alloc returns count zeroed elements that the other ranks reach without a copy: on the GPU if the
// communicator has one, and otherwise in host memory. An all-reduce is fastest when all ranks pass
// such buffers, or parts of them. Every rank calls it; counts may differ. The memory is valid until
// Free or Close.
func (c *Comm) Alloc(ctx context.Context, t Type, count int) (Buffer, error) {
	b, err := c.inner().Alloc(ctx, reduce.Type(t), count)
	return Buffer{b}, public(err)
}

// Register gives the caller's own GPU memory the speed of Alloc's. Every rank calls it. The memory must
// lie in one allocation, and stay allocated until Free or Close.
func (c *Comm) Register(ctx context.Context, b Buffer) error {
	return public(c.inner().Register(ctx, b.core))
}

// Free undoes Alloc or Register, after waiting for earlier calls. Every rank calls it, with its buffer
// from the same call. Graphs that use the buffer must not be running, or be replayed again.
func (c *Comm) Free(ctx context.Context, b Buffer) error { return public(c.inner().Free(ctx, b.core)) }
