package shoal

import (
	"cmp"
	"context"
	"io"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/status"
)

// Comm is one rank's end of a communicator. Its methods may be called from any goroutine, but the
// program must give its collectives the same order on every rank.
type Comm struct {
	core       *comm.Rank
	rank, size int
	compressor comm.Compressor
	closed     atomic.Bool
}

func newComm(ctx context.Context, core *comm.Rank, err error) (*Comm, error) {
	if core == nil {
		return nil, public(err)
	}
	c := &Comm{core: core, rank: core.Group.Rank(), size: core.Group.Size()}
	if c.compressor, err = core.NewCompressor(ctx); err != nil {
		_ = c.Close() // the first error is the one that matters
		return nil, publicUnder(ctx, err)
	}
	return c, nil
}

// Rank returns this rank's number, from 0.
func (c *Comm) Rank() int { return c.rank }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.size }

// Err returns the error that has stuck to the communicator, or nil. It does not wait.
func (c *Comm) Err() error {
	if err := c.checkOpen(); err != nil {
		return err
	}
	return public(c.core.Monitor.Err())
}

func (c *Comm) isOpen() bool { return c != nil && c.core != nil && !c.closed.Load() }

func (c *Comm) checkOpen() error {
	switch {
	case c.isOpen():
		return nil
	case c == nil || c.core == nil:
		return invalidf("the communicator is nil; make one with Init, Local or Join")
	}
	return wrap(&health.Fault{Kind: health.Closed, Detail: "make a new one, or close it after its last call"})
}

// Wait returns when the work now on a stream is complete, with the communicator's error if it has one.
func (c *Comm) Wait(ctx context.Context, stream uintptr) error {
	if err := cmp.Or(c.checkOpen(), checkNotNil(ctx)); err != nil {
		return err
	}
	if c.core.GPU == nil {
		return invalidf("the communicator has no GPU, and so no streams; make it with OnGPU")
	}
	mark, err := c.core.GPU.Mark(stream)
	if err != nil {
		return public(err)
	}
	return publicUnder(ctx, c.core.GPU.Await(ctx, mark))
}

// Abort ends every call and kernel of the communicator, on all ranks, with [ErrAborted]. It needs no
// other rank and does not wait. The communicator must still be closed.
func (c *Comm) Abort() {
	if c != nil && c.core != nil { // also during Close, which may be waiting for a kernel
		c.core.Monitor.Abort()
	}
}

// Close waits for the calls that are queued on the GPU, ends those on host memory with [ErrClosed], and
// frees the communicator with the buffers that it allocated. Abort ends the wait. Graphs that hold its
// calls must have finished, and must not be replayed again. Other ranks need not close at the same time.
// Closing again, or closing nil, does nothing.
func (c *Comm) Close() error {
	if c == nil || c.core == nil {
		return nil
	}
	c.closed.Store(true)
	return public(c.core.Close())
}

// Split makes a communicator of the ranks that pass the same color, ordered by key and then by rank.
// Every rank calls it. One that passes a negative color gets nil.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	if err := c.ready(ctx); err != nil {
		return nil, err
	}
	child, err := c.core.Split(ctx, color, key)
	return newComm(ctx, child, err)
}

// Shrink makes a communicator without the excluded ranks, which need not be alive. All the others call
// it, with the same list. It works after the communicator has failed, which must still be closed.
func (c *Comm) Shrink(ctx context.Context, excluded []int) (*Comm, error) {
	if err := cmp.Or(c.checkOpen(), checkContext(ctx)); err != nil {
		return nil, err
	}
	child, err := c.core.Shrink(ctx, excluded)
	return newComm(ctx, child, err)
}

// Stats describes a rank's calls, and its use of memory and of its links.
type Stats struct {
	// Collectives and Transfers count the calls that have started; a transfer is a send or a receive. Each
	// replay of a captured collective counts.
	Collectives, Transfers uint64
	// Waited estimates the time spent waiting for other ranks, from twenty samples a second. The rank that
	// has waited least is the one that holds the others up.
	Waited time.Duration
	// ScratchBytes is the most memory that the rank holds for itself, on the host and the GPU together.
	ScratchBytes int
	// BytesSent is the data that has gone to each rank, without headers and flags. A kernel's counts
	// once it has finished.
	BytesSent []uint64
}

// Stats returns the rank's counters. Those of a closed communicator are zero.
func (c *Comm) Stats() Stats {
	if c.checkOpen() != nil {
		return Stats{}
	}
	traffic, err := c.core.Traffic()
	if err != nil {
		_ = c.core.Monitor.Fail(err) // the GPU is broken, as Err will say
	}
	report := c.core.Monitor.Report()
	stats := Stats{Waited: report.Waited, ScratchBytes: c.core.ScratchBytes(), BytesSent: traffic}
	stats.Collectives, stats.Transfers = report.Counts()
	return stats
}

// WriteTrace writes this rank's recent calls as JSON that Perfetto opens. It involves no other rank, and works
// during calls and after a failure.
func (c *Comm) WriteTrace(w io.Writer) error {
	if err := c.checkOpen(); err != nil {
		return err
	}
	if w == nil {
		return invalidf("the writer is nil; pass a file or a buffer")
	}
	return public(status.WriteTrace(w, c.core.Monitor.OwnSurvey()))
}
