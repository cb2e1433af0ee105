package main

import (
	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tools/bench"
)

// The verbs of a request.
const (
	verbPrepare = iota // give a slot new buffers, and make one call
	verbTime           // answer with the time per call
	verbCheck          // answer with the wrong elements
)

// request is the referee's message; a contest.Outcome answers it. mpi/rank.c has the same structs.
type request struct {
	Verb, Slot int64

	// For verbPrepare.
	Collective, Type, Count, InputBytes, OutputBytes int64
	Op, Root, Buffers, OffsetBytes, InPlace          int64
	// For verbTime.
	Warmups, Calls, Touch, Communicate int64
	// For verbCheck. MPI ranks cannot make a bench.Pattern, so its tiles follow the request.
	Salt, InputTile, OutputTile, OutputParts int64
}

func prepareRequest(slot int, c contest.Case) request {
	w := c.Calls[0]
	input, output := w.BufferBytes()
	return request{
		Verb: verbPrepare, Slot: int64(slot), Collective: int64(w.Collective), Type: int64(w.Type), Count: int64(w.Count),
		InputBytes: int64(input), OutputBytes: int64(output), Op: int64(w.Op), Root: int64(w.Root),
		Buffers: int64(c.Buffers), OffsetBytes: int64(c.Offset * w.Type.Size()), InPlace: flag(c.InPlace),
	}
}

func (r request) workload(ranks int) bench.Workload {
	return bench.Workload{
		Collective: plan.Collective(r.Collective), Type: reduce.Type(r.Type), Op: reduce.Op(r.Op),
		Root: int(r.Root), Ranks: ranks, Count: int(r.Count),
	}
}

func flag(set bool) int64 {
	if set {
		return 1
	}
	return 0
}
