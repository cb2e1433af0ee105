package main

import "github.com/shoal/shoal/bench/internal/contest"

type verb int64

const (
	verbJoinShoal verb = iota // answer with the time that it took, and the GPU's name as text
	verbJoinHost              // the same without the GPU, for the barriers of ranks that time only NCCL
	verbMakeID                // rank 0 answers with an NCCL id as text
	verbJoinNCCL              // with that id; answer with the time that it took, and NCCL's version
	verbAllocate              // a contender's buffers; answer with the number 1 if it has to be left out
	verbPrepare               // fill a workload's input, make one call, and capture the batch if it is replayed; answer with the bytes that Shoal sent, and its transports and its kernel as two lines
	verbTime
	verbCheck
	verbCopy            // rank 0 answers with the time to copy the largest size
	verbCopyThroughHost // rank 0 answers with the time for the request's copies of that size
	verbScratch         // answer with Shoal's bytes of scratch
)

// target is a contender at one size, or in one of the wide comparison's cases, in one mode.
// The numbers index the settings' lists.
type target struct {
	Contender, Workload int64
	Graph               bool
}

type request struct {
	Verb   verb
	Target target
	ID     ncclID
	// AsNCCL says that the id is for Shoal's library, and not for NCCL's.
	AsNCCL bool
	Copies hostCopies
}

type reply struct {
	contest.Outcome
	Number int64
	Text   [len(ncclID{})]byte
}
