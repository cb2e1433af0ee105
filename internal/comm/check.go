package comm

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// Request is a call as the user made it, not yet checked.
type Request struct {
	Collective plan.Collective
	Op         reduce.Op
	// Root is the peer of a send or a receive.
	Root     int
	Dst, Src Buffer

	// Varying says that the parts differ in length. An all-to-all then has Layouts, indexed by plan.Input and
	// plan.Output, and other collectives have Counts.
	Varying bool
	Counts  []int
	Layouts *[2]Layout

	// Tagged makes a send or a receive one with a tag. Tag and Source are as in call.Call.
	Tagged bool
	Tag    int32
	Source *int32
}

// Layout places one part for each rank in a buffer.
type Layout struct{ Counts, Offsets Buffer }

// key is the same for requests on host memory, without per-rank counts, that differ only in their addresses.
func (r *Request) key() host.Request {
	// The shifts keep the compiler from loading Collective and Op as one word, which would stall behind their two stores.
	kind := 1 | uint64(r.Collective)<<1 | uint64(r.Op)<<16 | r.Dst.word()<<24 | r.Src.word()<<40
	return host.Request{Kind: kind, Root: r.Root, DstCount: r.Dst.Count, SrcCount: r.Src.Count}
}

// uses returns which of its buffers a rank uses.
func (r *Request) uses(rank int) (src, dst bool) {
	switch r.Collective {
	case plan.Barrier:
		return false, false
	case plan.Send:
		return true, false
	case plan.Recv:
		return false, true
	case plan.Broadcast, plan.Scatter:
		return rank == r.Root, true
	case plan.Reduce, plan.Gather:
		return true, rank == r.Root
	default:
		return true, true
	}
}

// check turns a request into a call, and says whether its buffers are on the GPU.
func (c *Comm) check(r *Request, out *call.Call) (onDevice bool, err error) {
	if r.Root < 0 && !r.fromAnyRank() || r.Root >= c.size {
		return false, fault.Invalidf("%v names rank %d; ranks run from 0 to %d", r.Collective, r.Root, c.size-1)
	}
	usesSrc, usesDst := r.uses(c.rank)
	model := &r.Dst
	if usesSrc {
		model, out.Src = &r.Src, r.Src.region()
	}
	if usesDst {
		out.Dst = r.Dst.region()
	}
	both := usesSrc && usesDst
	if (usesSrc || usesDst) && (!isElement(model.Type) || !model.Made) || both && r.Src.Traits != r.Dst.Traits {
		if model, err = r.reconcile(usesSrc, usesDst); err != nil {
			return false, err
		}
	}
	out.Collective, out.Type, out.Op, out.Root = r.Collective, model.Type, r.Op, int32(r.Root)
	switch {
	case !out.Op.AppliesTo(out.Type):
		return false, fault.Invalidf("%v does not apply to %v; use Sum, Prod, Max, Min or Avg, or on integers And, Or or Xor", r.Op, out.Type)
	case model.OnDevice && c.parts.GPU == nil:
		return false, errNoGPU()
	case r.Varying:
		return model.OnDevice, c.checkParts(r, out, model.OnDevice)
	}

	srcParts, dstParts := r.Collective.Parts(c.size)
	out.Count = r.Dst.Count
	if usesSrc && srcParts == 1 {
		out.Count = r.Src.Count
	} else if dstParts > 1 {
		out.Count /= dstParts
	}
	if both && (r.Src.Count != srcParts*out.Count || r.Dst.Count != dstParts*out.Count) {
		return false, r.lengthError(c.size)
	}
	if both && overlap(&out.Src, &out.Dst) {
		err = checkOverlap(out, c.rank*out.PartBytes())
	}
	return model.OnDevice, err
}

// reconcile handles two buffers whose traits differ, as when one is unused or empty. It returns the one that gives the call
// its type.
func (r *Request) reconcile(usesSrc, usesDst bool) (*Buffer, error) {
	if err := r.Src.check("source"); usesSrc && err != nil {
		return nil, err
	}
	if err := r.Dst.check("destination"); usesDst && err != nil {
		return nil, err
	}
	switch {
	case (!usesSrc || !r.Src.Made) && (!usesDst || !r.Dst.Made):
		return nil, fault.Invalidf("the zero Buffer says neither the type nor the kind of memory; for no elements, pass Sub(0, 0) of a buffer")
	case !r.Src.Made:
		return &r.Dst, nil
	case !r.Dst.Made:
		return &r.Src, nil
	case r.Src.Type != r.Dst.Type:
		return nil, fault.Invalidf("the destination holds %v, but the source %v; give them the same type", r.Dst.Type, r.Src.Type)
	default:
		return nil, fault.Invalidf("one buffer is on a GPU and the other in host memory; put both in the same")
	}
}

func (r *Request) lengthError(size int) error {
	rule := "give them the same length"
	switch srcParts, dstParts := r.Collective.Parts(size); {
	case srcParts > 1 && dstParts > 1:
		rule += ", a multiple of the number of ranks"
	case srcParts > 1:
		rule = "make the source as long as the destination times the number of ranks"
	case dstParts > 1:
		rule = "make the destination as long as the source times the number of ranks"
	}
	return fault.Invalidf("%v on %d ranks has a destination of %d elements and a source of %d; %s",
		r.Collective, size, r.Dst.Count, r.Src.Count, rule)
}

func overlap(a, b *call.Region) bool {
	return a.Bytes > 0 && b.Bytes > 0 &&
		a.Address() < b.Address()+uintptr(b.Bytes) && b.Address() < a.Address()+uintptr(a.Bytes)
}

// checkOverlap refuses buffers that overlap in any way but the collective's in-place form. ownPart is the offset of this
// rank's part in a buffer that has one for each rank.
func checkOverlap(c *call.Call, ownPart int) error {
	if !overlap(&c.Src, &c.Dst) {
		return nil
	}
	src, dst, rule := c.Src.Address(), c.Dst.Address(), "pass the same buffer twice"
	switch c.Collective {
	case plan.AllGather, plan.Gather:
		dst, rule = dst+uintptr(ownPart), "make the source this rank's part of the destination"
	case plan.ReduceScatter, plan.Scatter:
		src, rule = src+uintptr(ownPart), "make the destination this rank's part of the source"
	}
	if src != dst {
		return fault.Invalidf("the buffers of %v partly overlap; keep them apart, or %s", c.Collective, rule)
	}
	return nil
}

func errNoGPU() error {
	return fault.Invalidf("the buffer is on a GPU, but the communicator has none; make it with OnGPU")
}
