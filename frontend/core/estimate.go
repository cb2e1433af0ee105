package main

// #include "core.h"
import "C"

import (
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

var collectives = map[C.int32_t]plan.Collective{
	C.SHOAL_ALL_REDUCE: plan.AllReduce, C.SHOAL_REDUCE: plan.Reduce, C.SHOAL_BROADCAST: plan.Broadcast,
	C.SHOAL_ALL_GATHER: plan.AllGather, C.SHOAL_REDUCE_SCATTER: plan.ReduceScatter, C.SHOAL_GATHER: plan.Gather,
	C.SHOAL_SCATTER: plan.Scatter, C.SHOAL_ALL_TO_ALL: plan.AllToAll, C.SHOAL_ALL_GATHER_V: plan.AllGather,
	C.SHOAL_REDUCE_SCATTER_V: plan.ReduceScatter, C.SHOAL_ALL_TO_ALL_V: plan.AllToAll,
	C.SHOAL_SEND: plan.Send, C.SHOAL_RECV: plan.Recv, C.SHOAL_BARRIER: plan.Barrier,
}

// Collectives follow each other, and transfers run beside them and each other.
//
//export shoal_go_estimate
func shoal_go_estimate(calls *C.shoal_call, count C.size_t, nanoseconds *C.int64_t, e *C.shoal_error) C.int {
	var inTurn, beside float64
	for _, c := range unsafe.Slice(calls, count) {
		microseconds, err := estimate(&c)
		switch {
		case err != nil:
			return report(err, e)
		case c.collective == C.SHOAL_SEND || c.collective == C.SHOAL_RECV:
			beside = max(beside, microseconds)
		default:
			inTurn += microseconds
		}
	}
	*nanoseconds = C.int64_t(1000 * max(inTurn, beside))
	return C.SHOAL_OK
}

func estimate(c *C.shoal_call) (microseconds float64, err error) {
	member, err := communicators.get(uint64(c.comm))
	if err != nil {
		return 0, err
	}
	collective, known := collectives[c.collective]
	if !known || uint32(c._type) >= uint32(reduce.NumTypes) {
		return 0, health.Invalidf("there is no collective %d on elements of type %d", c.collective, c._type)
	}
	t := translation{communicator: member, call: c}
	dstCount, srcCount := t.lengths()
	if t.locate(dstCount, srcCount); t.err != nil {
		return 0, t.err
	}
	shape := call.Shape{Collective: collective, Type: reduce.Type(c._type), Count: int(c.count)}
	if c.dst_counts != nil || c.src_counts != nil {
		shape.Count = max(dstCount, srcCount, 0) / member.Size()
	}
	core := comm.Behind(member.Comm)
	if t.onDevice && core.GPU != nil {
		return core.GPURouter.Estimate(&shape)
	}
	return core.HostRouter.Estimate(&shape)
}
