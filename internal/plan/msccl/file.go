// Package msccl reads MSCCL XML files, in the dialects of RCCL and of microsoft/msccl, verifies
// them as they are written, and lowers them to plans.
package msccl

import (
	"fmt"
	"strings"

	"github.com/shoal/shoal/internal/plan"
)

// Limits on a file. Reading stops at the first that is exceeded.
const (
	MaxFileBytes   = 16 << 20
	MaxDepth       = 8 // of nested XML elements
	MaxRanks       = 256
	MaxBlocks      = 216     // per rank
	MaxSteps       = 256     // per block
	MaxTotalSteps  = 1 << 17 // per file
	MaxChunks      = 1 << 15 // per buffer, scratch included
	MaxChunksMoved = 1 << 19 // the sum of every step's cnt
)

// MaxChannelScratch is the most scratch chunks that a channel of a lowered plan uses.
const MaxChannelScratch = 256

// Dialect is the runtime that a file was written for.
type Dialect string

// A file is in RCCL's dialect if it has all the attributes that RCCL requires.
const (
	RCCL      Dialect = "rccl"
	Microsoft Dialect = "microsoft"
)

// SizeRange is the total sizes, in bytes, that a file is meant for. Both bounds are inclusive.
type SizeRange struct{ Min, Max int64 }

// File is an MSCCL file that is well formed, but not yet known to be right.
type File struct {
	Path          string // as given to Read
	Name          string
	Dialect       Dialect
	Collective    plan.Collective
	Protocol      plan.Protocol
	Ranks         int
	ChunksPerPart int
	Sizes         SizeRange
	InPlace       bool
	OutOfPlace    bool
	Digest        [32]byte // SHA-256 of the file

	blocks [][]*block // by rank, then id
	steps  []*step    // by rank, then block, then position
}

// A block is a thread block: a sequence of steps with at most one link in each direction.
type block struct {
	position
	send, recv int // peers, or none
	channel    int
	steps      []*step
}

type step struct {
	position
	action
	src, dst plan.Ref // the first of count chunks
	count    int
	// The step of another block, on the same rank, that this one waits for.
	depBlock, depStep int
	signals           bool // whether another step may wait for this one

	index int // in File.steps
}

// An action is what a type of step does: it adds up what it takes, and hands the result on.
type action struct {
	receives, readsSrc, readsDst bool
	stores, sends                bool
}

var actions = map[string]action{
	"nop":  {},
	"s":    {readsSrc: true, sends: true},
	"r":    {receives: true, stores: true},
	"rcs":  {receives: true, stores: true, sends: true},
	"rrs":  {receives: true, readsSrc: true, sends: true},
	"rrc":  {receives: true, readsSrc: true, stores: true},
	"rrcs": {receives: true, readsSrc: true, stores: true, sends: true},
	"cpy":  {readsSrc: true, stores: true},
	"re":   {readsSrc: true, readsDst: true, stores: true},
}

const none = -1

// Error is a fault in a file. Rank, Block and Step are -1, and Line is 0, where they do not apply.
type Error struct {
	Path              string
	Line              int
	Rank, Block, Step int
	Problem           string
}

func (e *Error) Error() string {
	text := e.Path
	if e.Line > 0 {
		text += fmt.Sprintf(":%d", e.Line)
	}
	if e.Rank != none {
		text += ": " + position{rank: e.Rank, block: e.Block, step: e.Step}.String()
	}
	return text + ": " + e.Problem
}

// position is where an element is in a file.
type position struct{ line, rank, block, step int }

var nowhere = position{rank: none, block: none, step: none}

func (p position) String() string {
	parts := []string{fmt.Sprintf("rank %d", p.rank)}
	if p.block != none {
		parts = append(parts, fmt.Sprintf("block %d", p.block))
	}
	if p.step != none {
		parts = append(parts, fmt.Sprintf("step %d", p.step))
	}
	return strings.Join(parts, ", ")
}

func (f *File) fault(at position, format string, args ...any) error {
	return &Error{f.Path, at.line, at.rank, at.block, at.step, fmt.Sprintf(format, args...)}
}

func (f *File) blockOf(s *step) *block { return f.blocks[s.rank][s.block] }

// sizeFactor is the ratio of a call's total size, as MSCCL defines it, to the size of one part.
func sizeFactor(c plan.Collective, ranks int) int {
	if c == plan.AllGather || c == plan.ReduceScatter || c == plan.AllToAll {
		return ranks
	}
	return 1
}
