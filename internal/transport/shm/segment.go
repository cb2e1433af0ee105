// Package shm moves messages between the ranks of one host through a shared segment.
package shm

import (
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
)

const (
	lineBytes   = 64
	pageBytes   = 4096
	inlineBytes = lineBytes - 32
	// cachedSlotBytes is the best slot on one host. Larger ones fall out of the second-level cache and gain nothing.
	cachedSlotBytes = 32 << 10
	// The flagged protocols are for small messages.
	flaggedShare = 8
	// Small one-way messages have more slots, so that a root seldom waits for a rank that is not running.
	maxBacklog = 64
	smallShare = 16
	// Those of up to half a slot have fewer.
	mediumBacklog = 16
	mediumShare   = 2
	// multicastSlots is the length of a multicast queue's slot, in a link's slots.
	multicastSlots = 2
)

// Geometry is how a host's segment is divided. Each rank has a doorbell, then one queue for each
// peer and channel, then its multicast queue. Pages that are never used take no memory.
type Geometry struct {
	Ranks, Channels int
	slotBytes       int
	// backlog is the number of headers and of small slots in a queue: a power of two.
	backlog int
	// The lengths of the further slots for one-way messages are zero where a queue has none.
	smallBytes, mediumBytes int
	// spares is the number of spare slots in a queue.
	spares    int
	multicast bool
}

// NewGeometry fits the queues of one rank into the budget, in bytes. The longest slot is a power of two.
func NewGeometry(ranks, channels, maxSlotBytes, budget int) Geometry {
	g := Geometry{Ranks: ranks, Channels: channels, slotBytes: maxSlotBytes, backlog: plan.Depth}
	g.shrinkTo(budget)
	return g
}

// NewOneHostGeometry is NewGeometry for a communicator whose ranks all share the segment. It adds multicast queues, and
// spends what is left of the budget on small slots, then on spare slots, then on medium ones.
func NewOneHostGeometry(ranks, channels, budget int) Geometry {
	g := Geometry{Ranks: ranks, Channels: channels, slotBytes: cachedSlotBytes, backlog: plan.Depth, multicast: ranks >= call.LeastRanksToMulticast}
	g.shrinkTo(budget)
	g.backlog, g.smallBytes = maxBacklog, g.slotBytes/smallShare
	for g.RankBytes() > budget && g.backlog > plan.Depth {
		g.backlog >>= 1
	}
	if g.backlog == plan.Depth {
		g.smallBytes = 0
	}
	if g.spares = sparesPerQueue; g.RankBytes() > budget {
		g.spares = 0
	}
	if g.mediumBytes = g.slotBytes / mediumShare; g.RankBytes() > budget || g.backlog < mediumBacklog {
		g.mediumBytes = 0
	}
	return g
}

func (g *Geometry) shrinkTo(budget int) {
	for g.RankBytes() > budget && g.slotBytes > flaggedShare*lineBytes {
		g.slotBytes >>= 1
	}
}

// Capacity returns the most data that one message holds.
func (g *Geometry) Capacity(protocol plan.Protocol) int {
	switch protocol {
	case plan.LL:
		return g.flaggedSlotBytes() / 2
	case plan.LL128:
		return g.flaggedSlotBytes() / lineBytes * lineData &^ (call.ChunkAlignment - 1)
	default:
		return g.slotBytes
	}
}

// RankBytes returns each rank's share of the segment.
func (g *Geometry) RankBytes() int {
	return pageBytes + (g.Ranks-1)*g.Channels*g.queueBytes() + g.multicastBytes()
}

// ofMulticast returns the geometry of a multicast queue, which is laid out as a link's queue is.
func (g *Geometry) ofMulticast() *Geometry {
	return &Geometry{slotBytes: multicastSlots * g.slotBytes, backlog: g.backlog, smallBytes: g.smallBytes, mediumBytes: g.mediumBytes}
}

func (g *Geometry) multicastBytes() int {
	if !g.multicast {
		return 0
	}
	return g.ofMulticast().queueBytes()
}

// Bytes returns the size of the segment.
func (g *Geometry) Bytes() int { return g.Ranks * g.RankBytes() }

func (g *Geometry) flaggedSlotBytes() int { return g.slotBytes / flaggedShare }

func (g *Geometry) queueBytes() int {
	data := plan.Depth*(g.slotBytes+2*g.flaggedSlotBytes()) + g.backlog*g.smallBytes + mediumBacklog*g.mediumBytes + g.spares*g.slotBytes
	alignment := min(pageBytes, 1<<(bits.Len(uint(g.slotBytes))-1))
	return call.RoundUp(int(unsafe.Sizeof(control{}))+g.backlog*int(unsafe.Sizeof(header{})), alignment) + data
}

// header announces one message. Processors fetch lines in pairs, so each has a pair to itself.
type header struct {
	sequence  uint64
	signature uint64
	// released repeats the sender's count for the opposite queue, which saves the receiver a cache miss.
	released uint64
	// spare names the spare slot that holds the data, if one does.
	spare  uint64
	inline [inlineBytes]byte
	_      [lineBytes]byte
}

// control is the start of a queue, which the receiver writes. The sender's headers follow it.
type control struct {
	// Go checks a pointer for nil by reading its first byte, which must not cost a cache miss.
	_        [2 * lineBytes]byte
	released uint64
	// withdrawn is the signature of a call whose buffers the receiver has taken back early.
	withdrawn atomic.Uint64
	_         [2*lineBytes - 16]byte
}

// queue is one direction of a link, as mapped in this process.
type queue struct {
	*control
	lastHeader        uint64 // a mask
	ll, ll128, spares unsafe.Pointer
}

func (q *queue) header(sequence uint64) *header {
	return (*header)(unsafe.Add(unsafe.Pointer(q.control), unsafe.Sizeof(control{})+uintptr(sequence&q.lastHeader)*unsafe.Sizeof(header{})))
}

// slotOffsets returns where each kind of slot starts in a queue.
func (g *Geometry) slotOffsets() (medium, small, simple, ll, ll128 int) {
	ll128 = g.queueBytes() - plan.Depth*g.flaggedSlotBytes()
	ll = ll128 - plan.Depth*g.flaggedSlotBytes()
	simple = ll - plan.Depth*g.slotBytes
	small = simple - g.backlog*g.smallBytes
	return small - mediumBacklog*g.mediumBytes, small, simple, ll, ll128
}

func (g *Geometry) queue(segment []byte, from, to, channel int) queue {
	if from > to {
		from--
	}
	return g.queueAt(segment[to*g.RankBytes()+pageBytes+(from*g.Channels+channel)*g.queueBytes():])
}

// multicastQueue returns the one that a rank writes, which ends its share of the segment.
func (g *Geometry) multicastQueue(segment []byte, rank int) queue {
	return g.ofMulticast().queueAt(segment[(rank+1)*g.RankBytes()-g.multicastBytes():])
}

func (g *Geometry) queueAt(own []byte) queue {
	own = own[:g.queueBytes()]
	medium, _, _, ll, ll128 := g.slotOffsets()
	return queue{
		control: memory.At[control](own, 0), lastHeader: uint64(g.backlog - 1),
		ll: unsafe.Pointer(&own[ll]), ll128: unsafe.Pointer(&own[ll128]), spares: unsafe.Pointer(&own[medium-g.spares*g.slotBytes]),
	}
}

func (g *Geometry) doorbell(segment []byte, rank int) *doorbell {
	return memory.At[doorbell](segment, rank*g.RankBytes())
}
