package shoal

import (
	"context"

	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/fault"
)

// Group collects calls, through [InGroup], that then progress together: no send or receive waits for another to finish, or
// for a collective. A communicator's collectives keep their order. The calls may belong to several communicators.
//
// On a GPU, up to 160 sends and receives of one communicator progress together. More run in waves: each peer's first send
// and receive, then its second, and so on. The peers must then group their calls in the same way.
//
// The zero Group is empty and ready, as is one that has been run. It is for one goroutine at a time.
type Group struct {
	// Fused lets a GPU run up to 32 short collectives as one launch, with the same results. It asks what NCCL's groups
	// ask: every rank sets it and has the same collectives in its group, and none of those uses another's output.
	Fused bool

	core comm.Group
	// err is the first error of a call that tried to join.
	err error
}

func (g *Group) inner() *comm.Group {
	if g == nil {
		return nil
	}
	return &g.core
}

// Run makes the calls, and returns when they are complete, or queued if they have [OnStream]. If a
// call failed to join, Run makes none of them and returns that error again.
func (g *Group) Run(ctx context.Context) error {
	if g.err != nil {
		return g.abandon()
	}
	g.core.Fused = g.Fused
	return publicUnder(ctx, g.core.Run(ctx))
}

// Start is Run that returns once the calls have started. The handle must be waited for, even after an
// error.
func (g *Group) Start(ctx context.Context, handle *Handle) error {
	if handle == nil {
		return public(fault.Invalidf("the handle is nil; pass the address of a variable"))
	}
	if g.err != nil {
		return g.abandon()
	}
	g.core.Fused = g.Fused
	return public(g.core.Start(ctx, &handle.core))
}

// abandon empties a group that a call failed to join, and returns that call's error.
func (g *Group) abandon() (err error) {
	g.core.Reset()
	err, g.err = g.err, nil
	return err
}
