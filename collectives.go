package shoal

import (
	"context"

	"github.com/shoal/shoal/internal/plan"
)

// AllReduce combines every rank's src, element by element, into every rank's dst. The two have the
// same length and type, and may be the same buffer.
func (c *Comm) AllReduce(ctx context.Context, dst, src Buffer, op Op, options ...Option) error {
	return c.do(ctx, &request{collective: plan.AllReduce, dst: dst, src: src, op: op}, options)
}

// Barrier returns when every rank has called it. With OnStream it holds up the stream instead.
func (c *Comm) Barrier(ctx context.Context, options ...Option) error {
	return c.do(ctx, &request{collective: plan.Barrier}, options)
}

// Reduce is AllReduce with a result on the root only. Other ranks' dst is ignored.
func (c *Comm) Reduce(ctx context.Context, dst, src Buffer, op Op, root int, options ...Option) error {
	return c.do(ctx, &request{collective: plan.Reduce, dst: dst, src: src, op: op, root: root}, options)
}

// Broadcast copies the root's src to every rank's dst. Other ranks' src is ignored. The two may be the
// same buffer.
func (c *Comm) Broadcast(ctx context.Context, dst, src Buffer, root int, options ...Option) error {
	return c.do(ctx, &request{collective: plan.Broadcast, dst: dst, src: src, root: root}, options)
}

// AllGather fills every rank's dst with every rank's src, in rank order. To work in place, make src
// this rank's part of dst.
func (c *Comm) AllGather(ctx context.Context, dst, src Buffer, options ...Option) error {
	return c.do(ctx, &request{collective: plan.AllGather, dst: dst, src: src}, options)
}

// AllGatherV is AllGather in which rank r gives counts[r] elements. All ranks pass the same counts.
func (c *Comm) AllGatherV(ctx context.Context, dst, src Buffer, counts []int, options ...Option) error {
	return c.do(ctx, &request{collective: plan.AllGather, dst: dst, src: src, varying: true, counts: counts}, options)
}

// ReduceScatter combines every rank's src and leaves the r-th of Size equal parts in rank r's dst. To
// work in place, make dst this rank's part of src.
func (c *Comm) ReduceScatter(ctx context.Context, dst, src Buffer, op Op, options ...Option) error {
	return c.do(ctx, &request{collective: plan.ReduceScatter, dst: dst, src: src, op: op}, options)
}

// ReduceScatterV is ReduceScatter in which rank r gets counts[r] elements. All ranks pass the same counts.
func (c *Comm) ReduceScatterV(ctx context.Context, dst, src Buffer, op Op, counts []int, options ...Option) error {
	r := request{collective: plan.ReduceScatter, dst: dst, src: src, op: op, varying: true, counts: counts}
	return c.do(ctx, &r, options)
}

// Gather is AllGather with a result on the root only. Other ranks' dst is ignored.
func (c *Comm) Gather(ctx context.Context, dst, src Buffer, root int, options ...Option) error {
	return c.do(ctx, &request{collective: plan.Gather, dst: dst, src: src, root: root}, options)
}

// Scatter copies the r-th of Size equal parts of the root's src to rank r's dst. Other ranks' src is
// ignored. To work in place, make the root's dst its own part of src.
func (c *Comm) Scatter(ctx context.Context, dst, src Buffer, root int, options ...Option) error {
	return c.do(ctx, &request{collective: plan.Scatter, dst: dst, src: src, root: root}, options)
}

// AllToAll cuts both buffers into Size equal parts. Part j of rank i's src becomes part i of rank j's
// dst. The two may be the same buffer.
func (c *Comm) AllToAll(ctx context.Context, dst, src Buffer, options ...Option) error {
	return c.do(ctx, &request{collective: plan.AllToAll, dst: dst, src: src}, options)
}

// Layout places one part for each rank in a buffer. Both fields hold Size elements of type Int64, such
// as Slice of an []int, and count the buffer's elements.
type Layout struct{ Counts, Offsets Buffer }

// AllToAllV is AllToAll with parts of any length and place. What rank i sends to rank j must be as long
// as what j receives from i. The buffers must not overlap.
//
// For buffers on a GPU, the layouts may be on the GPU too. They are then read when the kernel runs, so
// an earlier kernel can compute them without the host waiting for it.
func (c *Comm) AllToAllV(ctx context.Context, dst, src Buffer, dstLayout, srcLayout Layout, options ...Option) error {
	layouts := [2]Layout{plan.Input: srcLayout, plan.Output: dstLayout}
	return c.do(ctx, &request{collective: plan.AllToAll, dst: dst, src: src, varying: true, layouts: &layouts}, options)
}

// Send gives src to a peer, whose Recv must have the same length and type. Messages between two ranks
// stay in order. It may wait for the peer, so put calls that depend on each other in one [Group].
func (c *Comm) Send(ctx context.Context, src Buffer, peer int, options ...Option) error {
	return c.do(ctx, &request{collective: plan.Send, src: src, root: peer}, options)
}

// Recv fills dst with the peer's next Send.
func (c *Comm) Recv(ctx context.Context, dst Buffer, peer int, options ...Option) error {
	return c.do(ctx, &request{collective: plan.Recv, dst: dst, root: peer}, options)
}
