package kernels

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
)

// Comm starts every kernel's argument. Collectives have one, and sends and receives another.
type Comm struct {
	// Columns holds one for each of the Width ranks of the machine.
	Columns driver.Ptr `c:"const Path*"`
	Blocks  driver.Ptr `c:"BlockState*"`
	// Troubled is taken by the first thread that reports trouble.
	Troubled driver.Ptr `c:"u64*"`
	Status   driver.Ptr `c:"Status*"`
	// Roster lists the columns in a block's table, unless those are just the machine's. There are Members of them.
	Roster driver.Ptr `c:"const Path* const*"`
	// A fused kernel works with the first Size members, and Rank is this one's place among those.
	Rank, Size, Members, Width, MaxBlocks uint32
	// SlotsAt and SlotBytes place the slots of a collective's protocol among a path's.
	SlotsAt, SlotBytes uint32
	_                  uint32
}

// Collective starts the argument of a collective's kernel.
type Collective struct {
	Comm                  `c:"comm"`
	Shape                 call.Packed
	Hash                  uint64
	Buffer                [2]driver.Ptr `c:"char*"` // by place
	PartBytes, ChunkBytes uint64
	SliceBytes, Slices    uint32
	Type, Op, Divisor     uint32
	// Recorded says that a kernel before this one has entered the call in the flight recorder.
	Recorded uint32
}

// The bits of a pattern, which describes a direct collective. A rank's input has a part for each rank; its output has;
// it adds what it gets; only the root has an input; only the root has an output. An all-reduce has the first three.
const (
	SendsEach = 1 << iota
	KeepsEach
	Reduces
	FromRoot
	ToRoot
)

// BufferDescriptor says where peers find a call's buffers.
type BufferDescriptor struct {
	// Shifts has a row for each registration, with what to add to an address to get each of the machine's ranks'.
	Shifts driver.Ptr `c:"const u64*"`
	// Drawn is the work counter, which is zero between calls.
	Drawn driver.Ptr `c:"u32*"`
	Row   [2]uint32  // by place
}

// PlanArgs is the argument of the interpreter.
type PlanArgs struct {
	Collective                       `c:"call"`
	Program                          driver.Ptr `c:"const Pack*"`
	Records, Channels, ChunksPerPart uint32
	Premultiplied, ChunkBits         uint32
	// RosterPerChannel says that Roster has Members for each channel, and Bundled that a message may hold several chunks.
	RosterPerChannel, Bundled uint32
	Format                    uint32
	// A block's scratch is the InSlots of its path in OwnColumn.
	OwnColumn driver.Ptr `c:"const Path*"`
	// With per-rank counts, these give the parts of each buffer in elements, and how many elements and parts it has.
	Counts, Offsets [2]driver.Ptr `c:"const i64*"`
	Limit           [2]uint64
	Parts           [2]uint32
	Scalar          uint64
	DeviceScalar    driver.Ptr `c:"const void*"`
	Residual        driver.Ptr `c:"char*"`
}

// TwoShotArgs is what the two-shot kernels across hosts and with an epilogue have in common.
type TwoShotArgs struct {
	Collective `c:"call"`
	Buffers    BufferDescriptor
}

// ExchangeArgs is the argument of the kernel that runs any pattern on one host.
type ExchangeArgs struct {
	Collective    `c:"call"`
	Buffers       BufferDescriptor
	Pattern, Root uint32
	// Lag is how many rounds after a block has written a slot its peers read it: 1 or 2.
	Lag uint32
	// Discards says that slots, once read, are dropped from the cache.
	Discards uint32
}

// The ends of a Rail. A sum has up to two terms from other hosts, and goes on to one unless it is complete. A result
// comes from one, and goes on to up to two.
const (
	TermFrom = iota
	_
	SumTo
	ResultFrom
	ResultTo
	_
	RailEnds
)

// Rail is a rank's node in a ring or a tree of hosts.
type Rail struct {
	// Places has the member at each end. Terms and Targets say how many of TermFrom's and of ResultTo's exist.
	Places         [RailEnds]uint8
	Terms, Targets uint8
	// Lag is how many more sums leave before the first result is waited for. It is zero in a ring and at a tree's top.
	Lag uint32
}

// HostsArgs is the argument of the two-shot kernel across hosts.
type HostsArgs struct {
	TwoShotArgs `c:"inside"`
	// Channels take the Rails in turn.
	Rails             [2]Rail
	Pattern, Channels uint32
	// A ring has so many Hosts, and this one is number Home. A tree counts as a ring of one.
	Hosts, Home uint32
	// Each block goes round the ring Passes times, with messages of Group slices.
	Passes, Group uint32
}

// InlineArgs is the argument of the fused collectives under the ll protocol.
type InlineArgs struct {
	Collective `c:"call"`
	// To and From are each rank's inline slots, of Comm.SlotBytes. They follow the Fifo of the first block of collectives,
	// and two signatures for each block follow them.
	To, From      [MaxInlineRanks]driver.Ptr `c:"char*"`
	Pattern, Root uint32
	// These are what each rank sums in the flagless two-shot kernel. A flagless call's four lists have the peers first,
	// and this rank at their very end.
	ChunkStarts, ChunkLengths [MaxInlineRanks]uint32
	// Wide says that a flagless thread has several packs, that all are aligned, and that the divisor is a power of two.
	Wide, _ uint32
}

// CompressArgs is the argument of the quantised collectives.
type CompressArgs struct {
	Collective `c:"call"`
	// Share and Total are the elements of a rank's share and of the larger buffer, and Length those of a message.
	Share, Total   uint64
	Length, Format uint32
	// These say, as 0 or 1, which stages the collective has.
	Offers, Sums, Spreads, Collects uint32
}

// SliceGrain is the unit of Transfer.SliceGrains.
const SliceGrain = 256

// Transfer is one send or receive. Its slices are dealt to its blocks in rotation.
type Transfer struct {
	Data      driver.Ptr `c:"char*"`
	Signature uint64     // the type, over 56 bits of length
	// Peer is a place in the block's table.
	Peer, Activity uint8
	Blocks         uint16
	// SliceGrains is zero for a flagged message, whose slots Comm describes.
	SliceGrains uint16
	// Row is a send's registration, from which the peer reads it.
	Row uint16
}

// Launch places a kernel among the several launches of one call.
type Launch struct {
	// Doorbells is in host memory, by rank. It is zero unless the stream waits between the launches.
	Doorbells driver.Ptr `c:"u64*"`
	// Pauses is by block, then peer, then direction.
	Pauses      driver.Ptr `c:"Pause*"`
	First, Last uint32
}

// Transfers starts the argument of sends and receives. The Ranks of a block's table follow. Comm.Roster has a column for
// every rank that is in use, unless all are on the machine.
type Transfers struct {
	Comm   `c:"comm"`
	Launch Launch
	Shifts driver.Ptr `c:"const u64*"`
	// The kernel also copies OwnBytes, which the rank sends to itself.
	OwnFrom, OwnTo  driver.Ptr `c:"char*"`
	OwnBytes, Count uint32
}

// FewTransfers is for a short list, since a launch takes longer the larger its argument is.
type FewTransfers struct {
	Transfers `c:"all"`
	Ranks     [FewCapacity]uint16
	List      [FewCapacity]Transfer
}

// ManyTransfers is as large as an argument can be.
type ManyTransfers struct {
	Transfers `c:"all"`
	Ranks     [MaxMembers]uint16
	List      [ManyCapacity]Transfer
}

// StoreArgs is the argument of Set.StoreWords.
type StoreArgs struct {
	To    driver.Ptr `c:"u64*"`
	Count uint64
	Words [4 * MaxMembers]uint64
}

// ProbeArgs is the argument of Set.Probe.
type ProbeArgs struct {
	Fifos [MaxMembers]driver.Ptr `c:"Fifo*"` // by seat; zero for a rank that is not tested
	Seen  driver.Ptr             `c:"u64*"`  // by seat
	// Token is written first, unless it is zero.
	Token uint64
}

// PlanLaunch is the argument of StreamWaits.Plan.
type PlanLaunch struct {
	Launch Launch
	Args   PlanArgs
}

// LaunchEnd is the argument of StreamWaits.End and StreamWaits.RingPeers.
type LaunchEnd struct {
	Launch             Launch
	Comm               Comm
	Blocks, Collective uint32
}
