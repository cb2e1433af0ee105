package shoal

import (
	"context"

	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// AllReduce combines every rank's src, element by element, into every rank's dst. The two have the
// same length and type, and may be the same buffer.
func (c *Comm) AllReduce(ctx context.Context, dst, src Buffer, op Op, options ...Option) error {
	r := comm.Request{Collective: plan.AllReduce, Dst: dst.core, Src: src.core, Op: reduce.Op(op)}
	return c.do(ctx, &r, options)
}

// Barrier returns when every rank has called it. With OnStream it holds up the stream instead.
func (c *Comm) Barrier(ctx context.Context, options ...Option) error {
	return c.do(ctx, &comm.Request{Collective: plan.Barrier}, options)
}

// Reduce is AllReduce with a result on the root only. Other ranks' dst is ignored.
func (c *Comm) Reduce(ctx context.Context, dst, src Buffer, op Op, root int, options ...Option) error {
	r := comm.Request{Collective: plan.Reduce, Dst: dst.core, Src: src.core, Op: reduce.Op(op), Root: root}
	return c.do(ctx, &r, options)
}

// Broadcast copies the root's src to every rank's dst. Other ranks' src is ignored. The two may be the
// same buffer.
func (c *Comm) Broadcast(ctx context.Context, dst, src Buffer, root int, options ...Option) error {
	return c.do(ctx, &comm.Request{Collective: plan.Broadcast, Dst: dst.core, Src: src.core, Root: root}, options)
}

// AllGather fills every rank's dst with every rank's src, in rank order. To work in place, make src
// this rank's part of dst.
func (c *Comm) AllGather(ctx context.Context, dst, src Buffer, options ...Option) error {
	return c.do(ctx, &comm.Request{Collective: plan.AllGather, Dst: dst.core, Src: src.core}, options)
}

// AllGatherV is AllGather in which rank r gives counts[r] elements. All ranks pass the same counts.
func (c *Comm) AllGatherV(ctx context.Context, dst, src Buffer, counts []int, options ...Option) error {
	r := comm.Request{Collective: plan.AllGather, Dst: dst.core, Src: src.core, Varying: true, Counts: counts}
	return c.do(ctx, &r, options)
}

// ReduceScatter combines every rank's src and leaves the r-th of Size equal parts in rank r's dst. To
// work in place, make dst this rank's part of src.
func (c *Comm) ReduceScatter(ctx context.Context, dst, src Buffer, op Op, options ...Option) error {
	r := comm.Request{Collective: plan.ReduceScatter, Dst: dst.core, Src: src.core, Op: reduce.Op(op)}
	return c.do(ctx, &r, options)
}

// ReduceScatterV is ReduceScatter in which rank r gets counts[r] elements. All ranks pass the same counts.
func (c *Comm) ReduceScatterV(ctx context.Context, dst, src Buffer, op Op, counts []int, options ...Option) error {
	r := comm.Request{Collective: plan.ReduceScatter, Dst: dst.core, Src: src.core, Op: reduce.Op(op), Varying: true, Counts: counts}
	return c.do(ctx, &r, options)
}

// Gather is AllGather with a result on the root only. Other ranks' dst is ignored.
func (c *Comm) Gather(ctx context.Context, dst, src Buffer, root int, options ...Option) error {
	return c.do(ctx, &comm.Request{Collective: plan.Gather, Dst: dst.core, Src: src.core, Root: root}, options)
}

// Scatter copies the r-th of Size equal parts of the root's src to rank r's dst. Other ranks' src is
// ignored. To work in place, make the root's dst its own part of src.
func (c *Comm) Scatter(ctx context.Context, dst, src Buffer, root int, options ...Option) error {
	return c.do(ctx, &comm.Request{Collective: plan.Scatter, Dst: dst.core, Src: src.core, Root: root}, options)
}

// AllToAll cuts both buffers into Size equal parts. Part j of rank i's src becomes part i of rank j's
// dst. The two may be the same buffer.
func (c *Comm) AllToAll(ctx context.Context, dst, src Buffer, options ...Option) error {
	return c.do(ctx, &comm.Request{Collective: plan.AllToAll, Dst: dst.core, Src: src.core}, options)
}

// Layout says where the part for each rank lies in a buffer. Both fields hold one Int64 for each rank, as Slice of an []int
// does, and are measured in elements of the buffer.
type Layout struct{ Counts, Offsets Buffer }

// AllToAllV is AllToAll with parts of any length and place. What rank i sends to rank j must be as long
// as what j receives from i. The buffers must not overlap.
//
// For buffers on a GPU, the layouts may be on the GPU too. They are then read when the kernel runs, so
// an earlier kernel can compute them without the host waiting for it.
func (c *Comm) AllToAllV(ctx context.Context, dst, src Buffer, dstLayout, srcLayout Layout, options ...Option) error {
	layouts := [2]comm.Layout{
		plan.Input:  {Counts: srcLayout.Counts.core, Offsets: srcLayout.Offsets.core},
		plan.Output: {Counts: dstLayout.Counts.core, Offsets: dstLayout.Offsets.core},
	}
	r := comm.Request{Collective: plan.AllToAll, Dst: dst.core, Src: src.core, Varying: true, Layouts: &layouts}
	return c.do(ctx, &r, options)
}

// Send gives src to a peer, whose Recv must have the same length and type. Messages between two ranks
// stay in order. It may wait for the peer, so put calls that depend on each other in one [Group].
func (c *Comm) Send(ctx context.Context, src Buffer, peer int, options ...Option) error {
	return c.do(ctx, &comm.Request{Collective: plan.Send, Src: src.core, Root: peer}, options)
}

// Recv fills dst with the peer's next Send.
func (c *Comm) Recv(ctx context.Context, dst Buffer, peer int, options ...Option) error {
	return c.do(ctx, &comm.Request{Collective: plan.Recv, Dst: dst.core, Root: peer}, options)
}

func (c *Comm) do(ctx context.Context, r *comm.Request, options []Option) error {
	if len(options) > 0 {
		return c.doWith(ctx, r, options)
	}
	return publicUnder(ctx, c.inner().Do(ctx, r, nil))
}
