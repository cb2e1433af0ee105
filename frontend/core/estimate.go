package main

// #include "core.h"
import "C"

import (
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
)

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
		case collectives[c.collective] == plan.Send || collectives[c.collective] == plan.Recv:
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
	t := translation{communicator: member, call: c}
	collective, kind := t.collective(), t.elementType()
	if t.err != nil {
		return 0, fault.Invalidf("there is no collective %d on elements of type %d", c.collective, c._type)
	}
	dstCount, srcCount := t.lengths()
	if t.locate(dstCount, srcCount); t.err != nil {
		return 0, t.err
	}
	shape := call.Shape{Collective: collective, Type: kind, Count: int(c.count)}
	if c.dst_counts != nil || c.src_counts != nil {
		shape.Count = max(dstCount, srcCount, 0) / member.Size()
	}
	return member.Estimate(&shape, t.onDevice)
}
