package shoal

import (
	"context"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/plan"
)

// The limits of a [Signal]: the number of contexts, and of indexes in each.
const (
	MaxContexts = call.MaxContexts
	MaxSignals  = call.MaxSignals
)

// Window is memory of every rank that the others may write without any call on its part. Its methods may be called
// from any goroutine.
//
// Puts, signals and waits take the options [OnStream], [Async], [InGroup] and [Explain]. A rank's puts and signals to one peer in
// one context arrive in the order of its calls. A rank may be its own peer.
type Window struct{ core *comm.Window }

// Signal names one of the counters that a rank keeps for each peer. They belong to the communicator and not to a window, and
// exist once its first window is open. A program that needs only one counter can use the zero Signal.
type Signal struct {
	// Context is below MaxContexts, and Index below MaxSignals.
	Context, Index int
}

// Expected is how many of a peer's signals a wait takes.
type Expected struct {
	Peer, Count int
	Signal      Signal
}

// OpenWindow lets the other ranks put into a buffer: on the GPU if the rank has one, and otherwise in host memory. Every
// rank calls it; lengths may differ. The memory may be the caller's own, or some of Alloc's, which is fastest. It must
// stay allocated until the window or the communicator is closed.
func (c *Comm) OpenWindow(ctx context.Context, b Buffer) (*Window, error) {
	core, err := c.inner().OpenWindow(ctx, b.core)
	if err != nil {
		return nil, publicUnder(ctx, err)
	}
	return &Window{core}, nil
}

func (w *Window) inner() *comm.Window {
	if w == nil {
		return nil
	}
	return w.core
}

// Put writes src into a peer's part of the window, at an offset that counts elements of src's type. When it is
// complete, src may be changed. The peer may read the data once it has waited for a later signal of this rank's.
func (w *Window) Put(ctx context.Context, src Buffer, peer, offset int, options ...Option) error {
	a := comm.Access{Kind: plan.Put, Peer: peer, Src: src.core, Window: w.inner(), Offset: offset}
	return access(ctx, w.inner().Comm(), &a, options)
}

// PutSignal is Put followed by [Comm.Signal], at the cost of one call.
func (w *Window) PutSignal(ctx context.Context, src Buffer, peer, offset int, signal Signal, options ...Option) error {
	a := comm.Access{Kind: plan.PutSignal, Peer: peer, Src: src.core, Window: w.inner(), Offset: offset, Signal: comm.Signal(signal)}
	return access(ctx, w.inner().Comm(), &a, options)
}

// Peer returns a rank's part of the window, as elements of this rank's type, if this rank can address it. That holds
// for GPUs that reach each other, and on a host for Alloc's memory and for ranks of one process.
func (w *Window) Peer(rank int) (b Buffer, ok bool) {
	b.core, ok = w.inner().Peer(rank)
	return b, ok
}

// Close returns when the earlier puts of all ranks have landed, and the memory is the caller's alone. Every rank calls
// it. Graphs that use the window must not be running, or be replayed again. Closing again does nothing.
func (w *Window) Close(ctx context.Context) error { return publicUnder(ctx, w.inner().Close(ctx)) }

// Signal counts one signal at a peer, after this rank's earlier puts to it.
func (c *Comm) Signal(ctx context.Context, peer int, signal Signal, options ...Option) error {
	return access(ctx, c.inner(), &comm.Access{Kind: plan.Signal, Peer: peer, Signal: comm.Signal(signal)}, options)
}

// WaitSignal waits for signals that no earlier wait has taken. What their senders put before them is then visible.
func (c *Comm) WaitSignal(ctx context.Context, expected []Expected, options ...Option) error {
	var room [16]comm.Expected
	converted := room[:0]
	for _, e := range expected {
		converted = append(converted, comm.Expected{Peer: e.Peer, Count: e.Count, Signal: comm.Signal(e.Signal)})
	}
	var o comm.Options
	to, err := gather(options, &o)
	if err == nil {
		err = c.inner().WaitSignal(ctx, converted, &o)
	}
	return to.report(ctx, &o, err)
}

func access(ctx context.Context, c *comm.Comm, a *comm.Access, options []Option) error {
	var o comm.Options
	to, err := gather(options, &o)
	if err == nil {
		err = c.Put(ctx, a, &o)
	}
	return to.report(ctx, &o, err)
}
