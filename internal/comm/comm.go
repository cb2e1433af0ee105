package comm

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
)

// Comm is one rank's communicator, as the Go API and the C front ends call it. It checks their arguments, so that
// the Rank under it need not. Its methods may be called from any goroutine. Those that stand behind the Go API
// take a nil Comm, and are documented there.
type Comm struct {
	parts      *Rank
	rank, size int
	compressor compressor
	closed     atomic.Bool
}

// newComm takes the results of a function that makes a Rank.
func newComm(ctx context.Context, parts *Rank, err error) (*Comm, error) {
	if parts == nil {
		return nil, err
	}
	c := &Comm{parts: parts, rank: parts.Group.Rank(), size: parts.Group.Size()}
	if c.compressor, err = parts.newCompressor(ctx); err != nil {
		_ = c.Close() // the first error is the one that matters
		return nil, err
	}
	return c, nil
}

// Rank returns this rank's number.
func (c *Comm) Rank() int {
	if c == nil {
		return 0
	}
	return c.rank
}

// Size returns the number of ranks.
func (c *Comm) Size() int {
	if c == nil {
		return 0
	}
	return c.size
}

// FNUZ reports whether the rank has a GPU whose own 8-bit floats are the FNUZ ones.
func (c *Comm) FNUZ() bool { return c.parts.GPU != nil && c.parts.GPU.Info().FNUZ }

// Err returns the error with which the communicator has failed, or nil.
func (c *Comm) Err() error {
	if err := c.checkOpen(); err != nil {
		return err
	}
	return c.parts.Monitor.Err()
}

func (c *Comm) isOpen() bool { return c != nil && !c.closed.Load() }

func (c *Comm) checkOpen() error {
	switch {
	case c.isOpen():
		return nil
	case c == nil:
		return fault.Invalidf("the communicator is nil; make one with Init, Local or Join")
	}
	return &fault.Error{Kind: fault.Closed, Detail: "make a new one, or close it after its last call"}
}

// ready returns what keeps a call from starting, if anything does.
func (c *Comm) ready(ctx context.Context) error {
	if err := c.Err(); err != nil {
		return err
	}
	return checkContext(ctx)
}

// checkContext keeps a call from starting under a context that has ended, which leaves the
// communicator as it was.
func checkContext(ctx context.Context) error {
	if err := checkNotNil(ctx); err != nil {
		return err
	}
	return ctx.Err()
}

func checkNotNil(ctx context.Context) error {
	if ctx == nil {
		return fault.Invalidf("the context is nil; pass context.Background() if there is no other")
	}
	return nil
}

// Wait returns when the work now on a stream is complete.
func (c *Comm) Wait(ctx context.Context, stream uintptr) error {
	if err := cmp.Or(c.checkOpen(), checkNotNil(ctx)); err != nil {
		return err
	}
	if c.parts.GPU == nil {
		return errNoStreams()
	}
	mark, err := c.parts.GPU.Mark(stream)
	if err != nil {
		return err
	}
	return c.parts.GPU.Await(ctx, mark)
}

func errNoStreams() error {
	return fault.Invalidf("the communicator has no GPU, and so no streams; make it with OnGPU")
}

// SetTimeout replaces SHOAL_TIMEOUT for this rank's calls, those under way too. Zero means none.
func (c *Comm) SetTimeout(timeout time.Duration) error {
	if timeout < 0 {
		return fault.Invalidf("the timeout is %v; pass zero for none", timeout)
	}
	c.parts.Monitor.SetTimeout(cmp.Or(timeout, config.Forever))
	return nil
}

// Culprits returns the ranks that the communicator's failure blames, in ascending order.
func (c *Comm) Culprits() (ranks []int) {
	if failure, ok := errors.AsType[*fault.Error](c.Err()); ok {
		for _, culprit := range failure.Culprits {
			ranks = append(ranks, culprit.Rank)
		}
	}
	slices.Sort(ranks)
	return slices.Compact(ranks)
}

// Idle reports whether no call is queued or under way.
func (c *Comm) Idle() bool { return c.parts.Idle() }

// Abort fails the communicator on all ranks. It also works during Close, which may be waiting for a kernel.
func (c *Comm) Abort() {
	if c != nil {
		c.parts.Monitor.Abort()
	}
}

// Close frees the communicator.
func (c *Comm) Close() error {
	if c == nil {
		return nil
	}
	c.closed.Store(true)
	return c.parts.Close()
}

// Split is collective. A rank that passes a negative colour gets nil.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	if err := c.ready(ctx); err != nil {
		return nil, err
	}
	child, err := c.parts.split(ctx, color, key)
	return newComm(ctx, child, err)
}

// Shrink is collective among the ranks that are not excluded. It works after a fault.
func (c *Comm) Shrink(ctx context.Context, excluded []int) (*Comm, error) {
	if err := cmp.Or(c.checkOpen(), checkContext(ctx)); err != nil {
		return nil, err
	}
	child, err := c.parts.shrink(ctx, excluded)
	return newComm(ctx, child, err)
}
