package main

// The verbs of a request.
const (
	verbPrepare = iota // allocate the next slot's buffers, and make one call
	verbTime           // answer with the time per call
	verbCheck          // answer with the wrong elements
)

// request is the referee's message; a contest.Outcome answers it. mpi/rank.c has the same structs.
type request struct {
	Verb, Slot int64

	// For verbPrepare.
	Collective, Type, Count, InputBytes, OutputBytes int64
	// For verbTime.
	Warmups, Calls, Touch, Communicate int64
	// For verbCheck. MPI ranks cannot make a bench.Pattern, so its tiles follow the request.
	Salt, InputTile, OutputTile, OutputParts int64
}
