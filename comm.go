package shoal

import (
	"context"
	"io"
	"time"

	"github.com/shoal/shoal/internal/comm"
)

// Comm is one rank's end of a communicator. Its methods may be called from any goroutine, but the
// program must give its collectives the same order on every rank.
type Comm struct{ core *comm.Comm }

func newComm(core *comm.Comm) *Comm {
	if core == nil {
		return nil
	}
	return &Comm{core}
}

// inner lets a nil Comm give an error instead of a panic.
func (c *Comm) inner() *comm.Comm {
	if c == nil {
		return nil
	}
	return c.core
}

// Rank returns this rank's number, from 0.
func (c *Comm) Rank() int { return c.core.Rank() }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.core.Size() }

// SetName is [Named] for a communicator that exists, such as one from Split. It involves no other rank.
func (c *Comm) SetName(name string) { c.inner().SetName(name) }

// Err returns the error with which the communicator has failed, or nil. It does not wait.
func (c *Comm) Err() error { return public(c.inner().Err()) }

// Wait returns when the work now on a stream is complete, with the communicator's error if it has one.
func (c *Comm) Wait(ctx context.Context, stream uintptr) error {
	return publicUnder(ctx, c.inner().Wait(ctx, stream))
}

// Abort ends every call and kernel of the communicator, on all ranks, with [ErrAborted]. It needs no
// other rank and does not wait. The communicator must still be closed.
func (c *Comm) Abort() { c.inner().Abort() }

// Close waits for the calls that are queued on the GPU, ends those on host memory with [ErrClosed], and
// frees the communicator with the buffers that it allocated. Abort ends the wait. Graphs that hold its
// calls must have finished, and must not be replayed again. Other ranks need not close at the same time.
// Closing again, or closing nil, does nothing.
func (c *Comm) Close() error { return public(c.inner().Close()) }

// Split makes a communicator of the ranks that pass the same color, ordered by key and then by rank.
// Every rank calls it. One that passes a negative color gets nil.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	child, err := c.inner().Split(ctx, color, key)
	return newComm(child), publicUnder(ctx, err)
}

// Shrink makes a communicator without the excluded ranks, which need not be alive. All the others call
// it, with the same list. It works after the communicator has failed, which must still be closed.
func (c *Comm) Shrink(ctx context.Context, excluded []int) (*Comm, error) {
	child, err := c.inner().Shrink(ctx, excluded)
	return newComm(child), publicUnlessEnded(ctx, err)
}

// Stats describes a rank's calls, and its use of memory and of its links.
type Stats struct {
	// Collectives and Transfers count the calls that have started; a transfer is a send or a receive. Each
	// replay of a captured collective counts.
	Collectives, Transfers uint64
	// Waited estimates the time spent waiting for other ranks, from twenty samples a second. The rank that
	// has waited least is the one that holds the others up.
	Waited time.Duration
	// ScratchBytes is the memory that the rank holds for itself, on the host and the GPU together. It grows as calls
	// first use a GPU's queues.
	ScratchBytes int
	// BytesSent is the data that has gone to each rank, without headers and flags. A kernel's data is added once it has
	// finished.
	BytesSent []uint64
	// DirectCalls counts the finished collectives and receives on a GPU that went straight between registered buffers.
	DirectCalls uint64
}

// Stats returns the rank's counters. Those of a closed communicator are zero.
func (c *Comm) Stats() Stats { return Stats(c.inner().Stats()) }

// WriteTrace writes this rank's recent calls as JSON that Perfetto opens. It involves no other rank, and works
// during calls and after a failure.
func (c *Comm) WriteTrace(w io.Writer) error { return public(c.inner().WriteTrace(w)) }
