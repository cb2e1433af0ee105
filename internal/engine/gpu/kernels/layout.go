package kernels

import (
	"sync/atomic"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
)

// This file declares the memory that kernels and Go share, and arguments.go the kernels' arguments. layout.cuh is
// generated from both. A tag gives a pointer its C type, or an embedded struct its C name.

//go:generate go run ./gen layout.cuh

// The kernels' limits.
const (
	MaxMembers   = plan.MaxPeers // in the table of one block
	MaxOperands  = plan.MaxOperands
	FewCapacity  = 16
	ManyCapacity = 160

	MaxInlineRanks = 8
	InlineSlots    = 3
	// Behind each rank's inline slots, a block has InlineSignatureBytes. Behind those of all blocks, it has InlineNoteBytes.
	InlineSignatureBytes = 16
	InlineNoteBytes      = 256

	// ResultSlots is how many slots a block of the two-shot kernel leaves its sums in.
	ResultSlots = 2
	// DoorbellWords keeps each rank's doorbells in a cache line of their own.
	DoorbellWords = 16
)

// What a block may be waiting in.
const (
	InCollective = iota
	InSend
	InRecv
	// InWait is a wait for signals, whose Waiting.Call is their number.
	InWait
)

// What a kernel may report.
const (
	NoTrouble = iota
	WrongSignature
	OverlappingCalls
	BadLayout
	UnequalOwnParts
	// BadRouting has the arguments of call.ExpertError in Activity, Call, Got and Want.
	BadRouting
)

// Header announces one message. Each word is 32 bits of the signature under the message's stamp, so the words need no
// order between them.
type Header struct {
	Word [2]atomic.Uint64
	// Note holds a message's length for the proxy, or else addresses of registered buffers.
	Note [4]uint64
}

// Fifo holds the flags that one block of a peer writes to the same block of this rank. The slots lie elsewhere,
// because they exist only once they are needed.
type Fifo struct {
	Headers [plan.Depth]Header
	// Released is how many of this rank's messages the peer has finished with.
	Released atomic.Uint64
	// Wanted tells the proxy how many messages a kernel needs before it can go on.
	Wanted atomic.Uint64
	// Arrived is the number of the peer's latest collective, and Probe what it wrote to test the link. Only the first
	// block of collectives has them.
	Arrived, Probe uint64
	_              [4]uint64
}

// Path is where a block reaches the same block of a peer. Only the host writes it. A peer's column has a Path for each
// of Comm.MaxBlocks, and then Counters for each.
type Path struct {
	In, Out driver.Ptr `c:"Fifo*"`
	// These are zero until a call needs them.
	InSlots, OutSlots driver.Ptr `c:"char*"`
	// Results is where the peer leaves the two-shot kernel's sums.
	Results driver.Ptr `c:"char*"`
	// SlotBytes is the distance between the slots of sends and receives, and of all that the proxy carries.
	SlotBytes uint32
	// Rank is the peer's in the communicator, and Seat its place among the ranks of the machine, if it is one.
	Rank          uint16
	Seat, Proxied uint8
}

// Counters is what a block remembers of a path between kernels. The counts wrap.
type Counters struct {
	BytesSent                uint64
	Sent, Credited, Received uint32
	LLSent, LLReceived       uint32
	_                        uint32
}

// BlockState is what a block keeps between kernels, apart from its counters.
type BlockState struct {
	Calls, InlineCalls, Busy uint64
	// Direct counts the first block's collectives, or its received messages, that no slot carried.
	Direct uint64
}

// Pause is where a block stands with one peer, in one direction, when its launch has ended before the call.
type Pause struct {
	// Position counts a collective's steps, or is the index of a send or receive. Offset lies within that.
	Position, Offset uint64
	// Call and Progress are as in Waiting.
	Call uint64
	// Owed is the signature of a send whose buffer the peer may still be reading, or zero.
	Owed uint64
	// Wake is zero, or bit 32 over the count that the block last saw of the peer.
	Wake uint64
	// Waits is as Waiting.Present.
	Progress, Waits uint32
}

// Waiting is a long wait for one peer. Present is one more than its rank, or zero.
type Waiting struct{ Present, Call, Progress atomic.Uint64 }

// Status is the host memory through which kernels and the monitor talk.
type Status struct {
	Abort, Trouble                  atomic.Uint64
	Activity, Peer, Call, Got, Want uint64
	_                               uint64
	Recorder                        health.FlightRecorder
	Waiting                         [(InWait + 1) * MaxMembers]Waiting // by activity, then the peer's place in a block's table
	// Receipts count the kernels of puts, and of waits, that have ended.
	Receipts [2]atomic.Uint64
}

// A program is an array of records: its channels, then their steps, then their operands.
type (
	// ChannelRecord is one sequence of steps.
	ChannelRecord struct{ FirstStep, Steps, MaxLag, _ uint32 }

	// Batch describes moves that are made together.
	Batch struct {
		Moves      uint16
		Widest     uint16 // the most sources of a reduction; 0 if all are copies
		Reciprocal uint32 // 2^31 / Moves, rounded up
	}

	// StepRecord is one step.
	StepRecord struct {
		FirstOperand  uint32
		Operands, Lag uint16
		Batch         `c:"batch"`
	}

	// OperandRecord is a source or target of a move.
	OperandRecord struct {
		// In a buffer, an index has the part above PlanArgs.ChunkBits of chunk. A wire's has a byte each for the peer's
		// place in the table, the chunk's place in its message, and that of the message's last chunk.
		Index, ExtentIndex uint32
		Place, ExtentPlace uint8
		Move               uint8
		Sources, Targets   uint8 // of the move
		Position           uint8 // among its operands, sources first
		Final, Coding      uint8
	}
)

// The bits of OperandRecord.Coding.
const (
	// Packed is a wire whose messages are compressed, and InCodedMove any operand of a move that has one.
	Packed = 1 << iota
	InCodedMove
)

// RecordBytes is the size of each record of a program.
const RecordBytes = 16

// Private stands in the table of shifts, and in a note, for memory that the peer cannot reach.
const Private = ^uint64(0)

// These stand in for a row of the table of shifts.
const (
	// Unregistered is a buffer that peers have not mapped.
	Unregistered = 0xffff
	// Unneeded is one that no peer would touch.
	Unneeded = 0xfffe
)
