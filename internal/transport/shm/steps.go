package shm

// The steps of sending and receiving a simple message. Each is small enough to be inlined, for callers that count
// nanoseconds. They wake nobody: Transport.Fence and Link.Wake must follow.

import (
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
)

const (
	// lookAhead is how many messages beyond the next a prefetch reaches, to stay clear of the line that is polled.
	lookAhead = 2
	// preparedBytes is as much of a slot as pays to prefetch while a message is on its way.
	preparedBytes = 2 << 10
)

// Slots says where some messages lie in a queue. It is the same for all links of a transport.
type Slots struct {
	offset, stride, mask uint64
	// window is how many may be in flight when one more is sent.
	window int
	// inline says that a message shares its header's cache line, and backlog that it is a short one-way message.
	inline, backlog bool
}

// The sets of slots in a queue. One-way messages that fit take the small or the medium ones, of which there are more.
const (
	ordinarySlots = iota
	smallSlots
	mediumSlots
	slotSets
)

// places holds the Slots of simple messages, by set.
type places struct {
	inline, apart           [slotSets]Slots
	smallBytes, mediumBytes int
}

// SlotsFor returns the place of messages like m.
func (l *Link) SlotsFor(m *transport.Message) *Slots {
	return l.transport.find(m.Bytes, m.OneWay && m.Protocol == plan.Simple)
}

func (p *places) find(bytes int, oneWay bool) *Slots {
	set := ordinarySlots
	if oneWay && bytes <= p.smallBytes {
		set = smallSlots
	} else if oneWay && bytes <= p.mediumBytes {
		set = mediumSlots
	}
	if bytes <= inlineBytes {
		return &p.inline[set]
	}
	return &p.apart[set]
}

func (p *places) place(g *Geometry) {
	slots := func(offset, bytes, count int) Slots {
		return Slots{offset: uint64(offset), stride: uint64(bytes), mask: uint64(count - 1), window: count - 1, backlog: count > plan.Depth}
	}
	p.smallBytes, p.mediumBytes = g.smallBytes, g.mediumBytes
	medium, small, simple, _, _ := g.slotOffsets()
	p.apart = [...]Slots{
		ordinarySlots: slots(simple, g.slotBytes, plan.Depth),
		smallSlots:    slots(small, g.smallBytes, g.backlog),
		mediumSlots:   slots(medium, g.mediumBytes, mediumBacklog),
	}
	for set, s := range p.apart {
		s.offset, s.stride = uint64(unsafe.Sizeof(control{})+unsafe.Offsetof(header{}.inline)), uint64(unsafe.Sizeof(header{}))
		s.mask, s.inline = uint64(g.backlog-1), true
		p.inline[set] = s
	}
}

func (s *Slots) at(q *queue, sequence uint64) unsafe.Pointer {
	return unsafe.Add(unsafe.Pointer(q.control), s.offset+sequence&s.mask*s.stride)
}

// HasRoom reports whether the next slot is free.
func (l *Link) HasRoom(s *Slots) bool { return l.InFlightAtMost(s.window) }

// Outgoing returns the next slot to fill.
func (l *Link) Outgoing(s *Slots) unsafe.Pointer {
	if spare := l.spares.outgoing; spare != 0 {
		return l.spares.slots[spare]
	}
	return s.at(&l.out, l.sent)
}

// Fill copies a message into that slot.
func (l *Link) Fill(s *Slots, data unsafe.Pointer, bytes int) {
	if l.spares.outgoing != 0 { // a spare is in this core's cache already
		reduce.Copy(l.Outgoing(s), data, bytes)
	} else {
		l.filler.fill(l.Outgoing(s), data, bytes)
	}
}

// Post sends the slot that has been filled.
func (l *Link) Post(signature uint64) {
	l.announce(signature)
	l.sent++
}

func (l *Link) announce(signature uint64) {
	h := l.out.header(l.sent)
	h.signature, h.released, h.spare, l.spares.outgoing = signature, l.released, uint64(l.spares.outgoing), 0
	memory.StoreRelease(&h.sequence, stamp(l.sent))
}

// Arrived reports whether the next message's header is there.
func (l *Link) Arrived() bool {
	return atomic.LoadUint64(&l.in.header(l.released).sequence) == stamp(l.released)
}

// Open returns the signature of the message that has arrived.
func (l *Link) Open() uint64 {
	h := l.in.header(l.released)
	if int64(h.released-l.credited) > 0 {
		l.credited = h.released
	}
	l.spares.incoming = uint8(h.spare)
	return h.signature
}

// Incoming returns the data of the message that has arrived.
func (l *Link) Incoming(s *Slots) unsafe.Pointer {
	if spare := l.spares.incoming; spare != 0 {
		return l.spares.slots[spare]
	}
	return s.at(&l.in, l.released)
}

// Drop gives that message's slot back.
func (l *Link) Drop() {
	if spare := l.spares.incoming; spare != 0 {
		l.spares.keep(spare)
	}
	l.released++
	memory.StoreRelease(&l.in.released, l.released)
}

// Wake ends the peer's sleep.
func (l *Link) Wake() {
	if l.doorbell.armed.Load() != 0 {
		l.transport.ring(l.peer)
	}
}

// PrepareSend starts taking the lines of a later message of a backlog from the peer's cache, so that it can be written
// without waiting for them.
func (l *Link) PrepareSend(s *Slots, bytes int) {
	s.prepareWrite(&l.out, l.sent, l.credited, l.filler.cachedBytes(bytes))
}

func (s *Slots) prepareWrite(q *queue, next, credited uint64, bytes int) {
	if s.backlog {
		next += lookAhead
	}
	if next-credited > uint64(s.window) {
		return
	}
	if memory.PrefetchForWrite(unsafe.Pointer(q.header(next)), 1); !s.inline && bytes > 0 {
		memory.PrefetchForWrite(s.at(q, next), min(bytes, preparedBytes))
	}
}

// PrepareReceive is for a receiver that is behind its sender. It starts fetching a later message.
func (l *Link) PrepareReceive(s *Slots, bytes int) { s.prepareRead(&l.in, l.released+1, bytes) }

func (s *Slots) prepareRead(q *queue, next uint64, bytes int) {
	memory.Prefetch(unsafe.Pointer(q.header(next+lookAhead)), 1)
	if !s.inline && atomic.LoadUint64(&q.header(next).sequence) == stamp(next) {
		memory.Prefetch(s.at(q, next), min(bytes, preparedBytes))
	}
}

// PrepareHeader starts taking the next message's header from the peer's cache.
func (l *Link) PrepareHeader() { memory.PrefetchForWrite(unsafe.Pointer(l.out.header(l.sent)), 1) }

// Backlog reports whether a sender may be many messages ahead.
func (s *Slots) Backlog() bool { return s.backlog }

// Inline reports whether a message shares its header's cache line.
func (s *Slots) Inline() bool { return s.inline }
