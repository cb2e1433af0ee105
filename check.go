package shoal

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// request is a call as the user made it.
type request struct {
	collective plan.Collective
	op         Op
	root       int
	dst, src   Buffer

	varying bool
	counts  []int
	layouts *[2]Layout
}

// key is the same for requests on host memory, without per-rank counts, that differ only in their addresses.
func (r *request) key() host.Request {
	kind := 1 | uint64(r.collective)<<8 | uint64(r.op)<<16 | r.dst.word()<<24 | r.src.word()<<40
	return host.Request{Kind: kind, Root: r.root, DstCount: r.dst.count, SrcCount: r.src.count}
}

// uses returns which of its buffers a rank uses.
func (r *request) uses(rank int) (src, dst bool) {
	switch r.collective {
	case plan.Barrier:
		return false, false
	case plan.Send:
		return true, false
	case plan.Recv:
		return false, true
	case plan.Broadcast, plan.Scatter:
		return rank == r.root, true
	case plan.Reduce, plan.Gather:
		return true, rank == r.root
	default:
		return true, true
	}
}

// check turns a request into a call, and says whether its buffers are on the GPU.
func (c *Comm) check(r *request, out *call.Call) (onDevice bool, err error) {
	if r.root < 0 || r.root >= c.size {
		return false, invalidf("%v names rank %d; ranks run from 0 to %d", r.collective, r.root, c.size-1)
	}
	usesSrc, usesDst := r.uses(c.rank)
	model := &r.dst
	if usesSrc {
		model, out.Src = &r.src, r.src.region()
	}
	if usesDst {
		out.Dst = r.dst.region()
	}
	both := usesSrc && usesDst
	if (usesSrc || usesDst) && (!model.kind.valid() || !model.made) || both && r.src.traits != r.dst.traits {
		if model, err = r.reconcile(usesSrc, usesDst); err != nil {
			return false, err
		}
	}
	out.Collective, out.Type, out.Op, out.Root = r.collective, reduce.Type(model.kind), reduce.Op(r.op), int32(r.root)
	switch {
	case !out.Op.AppliesTo(out.Type):
		return false, invalidf("%v does not apply to %v; use Sum, Prod, Max, Min or Avg, or on integers And, Or or Xor", r.op, out.Type)
	case model.onDevice && c.core.GPU == nil:
		return false, errNoGPU()
	case r.varying:
		return model.onDevice, c.checkParts(r, out, model.onDevice)
	}

	srcParts, dstParts := r.collective.Parts(c.size)
	out.Count = r.dst.count
	if usesSrc && srcParts == 1 {
		out.Count = r.src.count
	} else if dstParts > 1 {
		out.Count /= dstParts
	}
	if both && (r.src.count != srcParts*out.Count || r.dst.count != dstParts*out.Count) {
		return false, r.lengthError(c.size)
	}
	if both && overlap(&out.Src, &out.Dst) {
		err = checkOverlap(out, c.rank*out.PartBytes())
	}
	return model.onDevice, err
}

// reconcile returns the buffer that gives the call its type, when they are not simply alike.
func (r *request) reconcile(usesSrc, usesDst bool) (*Buffer, error) {
	if err := r.src.check("source"); usesSrc && err != nil {
		return nil, err
	}
	if err := r.dst.check("destination"); usesDst && err != nil {
		return nil, err
	}
	switch {
	case (!usesSrc || !r.src.made) && (!usesDst || !r.dst.made):
		return nil, invalidf("the zero Buffer says neither the type nor the kind of memory; for no elements, pass Sub(0, 0) of a buffer")
	case !r.src.made:
		return &r.dst, nil
	case !r.dst.made:
		return &r.src, nil
	case r.src.kind != r.dst.kind:
		return nil, invalidf("the destination holds %v, but the source %v; give them the same type", r.dst.kind, r.src.kind)
	default:
		return nil, invalidf("one buffer is on a GPU and the other in host memory; put both in the same")
	}
}

func (r *request) lengthError(size int) error {
	rule := "give them the same length"
	switch srcParts, dstParts := r.collective.Parts(size); {
	case srcParts > 1 && dstParts > 1:
		rule += ", a multiple of the number of ranks"
	case srcParts > 1:
		rule = "make the source as long as the destination times the number of ranks"
	case dstParts > 1:
		rule = "make the destination as long as the source times the number of ranks"
	}
	return invalidf("%v on %d ranks has a destination of %d elements and a source of %d; %s",
		r.collective, size, r.dst.count, r.src.count, rule)
}

func overlap(a, b *call.Region) bool {
	return a.Bytes > 0 && b.Bytes > 0 &&
		a.Address() < b.Address()+uintptr(b.Bytes) && b.Address() < a.Address()+uintptr(a.Bytes)
}

// checkOverlap allows only the collective's form in place. ownPart is the offset of this rank's part
// in a buffer that has one for each rank.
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
		return invalidf("the buffers of %v partly overlap; keep them apart, or %s", c.Collective, rule)
	}
	return nil
}
