package kernels

import (
	"math"
	"sync/atomic"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
)

// These mirror layout.cuh, whose comments explain the fields. Compiling the kernels checks the sizes.

// The kernels' limits.
const (
	MaxRanks     = 64
	MaxOperands  = 384
	FewCapacity  = 4
	ManyCapacity = 160

	MaxInlineRanks  = 8
	InlineSlots     = 3
	InlineSlotBytes = 8192

	MaxLoans = 32
)

// Granted is what the host writes for a loan that all peers have mapped.
const Granted = 1

// The bits of a Pattern.
const (
	SendsEach = 1 << iota
	KeepsEach
	Reduces
	FromRoot
)

// What a block may be waiting in.
const (
	InCollective = iota
	InSend
	InRecv
)

// What a kernel may report.
const (
	NoTrouble = iota
	WrongSignature
	OverlappingCalls
	BadLayout
	UnequalOwnParts
)

// Mailbox starts what a peer writes to a block.
type Mailbox struct {
	Headers          [plan.Depth]Header
	Released, Wanted atomic.Uint64
	_                [6]uint64
}

// Header announces one message.
type Header struct {
	Word [2]atomic.Uint64
	Note [4]uint64
}

// Post announces the message with the given sequence number.
func (m *Mailbox) Post(sequence uint32, signature uint64) {
	h, stamp := &m.Headers[sequence%plan.Depth], uint64(sequence+1)<<32
	h.Word[0].Store(stamp | signature&math.MaxUint32)
	h.Word[1].Store(stamp | signature>>32)
}

// Poll returns the message with the given sequence number, if a kernel has published it.
func (m *Mailbox) Poll(sequence uint32) (signature uint64, bytes int, ok bool) {
	h := &m.Headers[sequence%plan.Depth]
	low, high := h.Word[0].Load(), h.Word[1].Load()
	if uint32(low>>32) != sequence+1 || uint32(high>>32) != sequence+1 {
		return 0, 0, false
	}
	return high<<32 | low&math.MaxUint32, int(h.Note[0]), true
}

// Link is a block's connection with a peer.
type Link struct {
	In, Out, Theirs          driver.Ptr
	BytesSent                uint64
	Sent, Credited, Received uint32
	LLSent, LLReceived       uint32
	Proxied                  uint32
	Shift                    int64
}

// BlockState is what a block keeps between kernels, apart from its links.
type BlockState struct{ Calls, InlineCalls, Busy, _ uint64 }

// Waiting is a long wait for one peer.
type Waiting struct{ Present, Call, Progress atomic.Uint64 }

// Status is the host memory through which kernels and the monitor talk.
type Status struct {
	Abort, Trouble                  atomic.Uint64
	Activity, Peer, Call, Got, Want uint64
	_                               uint64
	Journal                         health.FlightRecorder
	Waiting                         [3][MaxRanks]Waiting
}

// Comm starts every kernel's argument.
type Comm struct {
	Links, Blocks, Troubled, Status driver.Ptr
	Rank, Size, MaxBlocks           uint32
	SlotsAt, SlotBytes              uint32
	_                               uint32
}

// Collective starts the argument of a collective's kernel.
type Collective struct {
	Comm
	Shape                 call.Packed
	Hash                  uint64
	Buffer                [2]driver.Ptr
	PartBytes, ChunkBytes uint64
	PieceBytes, Pieces    uint32
	Type, Op, Divisor     uint32
	_                     uint32
}

// LaneRecord is one record of a program.
type LaneRecord struct{ FirstStep, Steps, MaxLag, _ uint32 }

// StepRecord is one record of a program.
type StepRecord struct {
	FirstOperand  uint32
	Operands, Lag uint16
	Moves, Widest uint16
	Reciprocal    uint32
}

// OperandRecord is one record of a program.
type OperandRecord struct {
	Slice, ExtentSlice      uint16
	Place, Part             uint8
	ExtentPlace, ExtentPart uint8
	Move                    uint16
	Sources, Targets        uint8
	Position, Final         uint8
	_                       [2]uint8
}

// RecordBytes is the size of each record of a program.
const RecordBytes = 16

// Reach says where peers find a call's buffers.
type Reach struct {
	Windows, Grants, Drawn driver.Ptr
	Location               [2]uint64
}

// PlanArgs is the argument of the interpreter.
type PlanArgs struct {
	Collective
	Program                           driver.Ptr
	Records, Lanes, Slices, ScratchAt uint32
	Counts, Offsets                   [2]driver.Ptr
	Limit                             [2]uint64
	Parts                             [2]uint32
	PreMultiplied, _                  uint32
	Scalar                            uint64
	DeviceScalar                      driver.Ptr
	Reach                             Reach
	Pattern, Root                     uint32
}

// AllReduceArgs is the argument of the fused all-reduce.
type AllReduceArgs struct {
	Collective
	Reach Reach
}

// InlineArgs is the argument of the fused collectives under the ll protocol.
type InlineArgs struct {
	Collective
	Areas         [MaxInlineRanks]driver.Ptr
	Pattern, Root uint32
}

// Transfer is one send or receive.
type Transfer struct {
	Data           driver.Ptr
	Signature      uint64
	Peer, Activity uint32
}

// TransferArgs is the argument of Set.ManyTransfers. Its first FewTransfersBytes serve Set.FewTransfers.
type TransferArgs struct {
	Comm
	Count, Misaligned uint32
	Transfers         [ManyCapacity]Transfer
}

// LayoutArgs is the argument of Set.StoreLayout.
type LayoutArgs struct {
	To driver.Ptr
	// Values holds the counts of the input and of the output, then their offsets.
	Values [4][MaxRanks]int64
}
