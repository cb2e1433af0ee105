package shm

// The steps of sending and receiving a simple message. Each is small enough to be inlined, for callers that count
// nanoseconds. They wake nobody: Transport.Fence and Link.Wake must follow.

import (
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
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
	// inline says that a message shares its header's cache line, and backlog that it is a small one-way message.
	inline, backlog bool
}

// SlotsFor returns the place of messages like m.
func (l *Link) SlotsFor(m *transport.Message) *Slots {
	t := l.transport
	backlog := 0
	if m.OneWay && m.Bytes <= t.smallBytes && m.Protocol == plan.Simple {
		backlog = 1
	}
	if m.Bytes <= inlineBytes {
		return &t.inline[backlog]
	}
	return &t.apart[backlog]
}

func (t *Transport) placeSlots() {
	g, headers := &t.geometry, uint64(unsafe.Sizeof(control{}))
	t.smallBytes = g.smallSlotBytes()
	small, simple, _, _ := g.slotOffsets()
	t.apart = [2]Slots{
		{offset: uint64(simple), stride: uint64(g.slotBytes), mask: plan.Depth - 1, window: plan.Depth - 1},
		{offset: uint64(small), stride: uint64(t.smallBytes), mask: uint64(g.backlog - 1), window: g.backlog - 1, backlog: true},
	}
	for i, s := range t.apart {
		s.offset, s.stride = headers+uint64(unsafe.Offsetof(header{}.inline)), uint64(unsafe.Sizeof(header{}))
		s.mask, s.inline = uint64(g.backlog-1), true
		t.inline[i] = s
	}
}

func (s *Slots) at(q *queue, sequence uint64) unsafe.Pointer {
	return unsafe.Add(unsafe.Pointer(q.control), s.offset+sequence&s.mask*s.stride)
}

// HasRoom reports whether the next slot is free.
func (l *Link) HasRoom(s *Slots) bool { return l.InFlightAtMost(s.window) }

// Outgoing returns the next slot to fill.
func (l *Link) Outgoing(s *Slots) unsafe.Pointer { return s.at(&l.out, l.sent) }

// Post sends the slot that has been filled.
func (l *Link) Post(signature uint64) {
	l.announce(signature)
	l.sent++
}

func (l *Link) announce(signature uint64) {
	h := l.out.header(l.sent)
	h.signature, h.released = signature, l.released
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
	return h.signature
}

// Incoming returns the data of the message that has arrived.
func (l *Link) Incoming(s *Slots) unsafe.Pointer { return s.at(&l.in, l.released) }

// Drop gives that message's slot back.
func (l *Link) Drop() {
	l.released++
	memory.StoreRelease(&l.in.released, l.released)
}

// Wake ends the peer's sleep.
func (l *Link) Wake() {
	if l.peer.doorbell.armed.Load() != 0 {
		l.transport.ring(l.peer)
	}
}

// PrepareSend starts taking lines from the peer's cache, so that later messages can be written without
// waiting for them. The peer must be done with the next slot, unless it is one of a backlog.
func (l *Link) PrepareSend(s *Slots, bytes int) {
	next := l.sent
	if s.backlog {
		if next += lookAhead; next-l.credited > uint64(s.window) {
			return
		}
		memory.PrefetchForWrite(unsafe.Pointer(l.out.header(next)), 1)
	}
	if !s.inline {
		memory.PrefetchForWrite(s.at(&l.out, next), min(bytes, preparedBytes))
	}
}

// PrepareReceive is for a receiver that is behind its sender. It starts fetching a later message of a backlog.
func (l *Link) PrepareReceive(s *Slots, bytes int) {
	next := l.released + 1
	memory.Prefetch(unsafe.Pointer(l.in.header(next+lookAhead)), 1)
	if !s.inline && atomic.LoadUint64(&l.in.header(next).sequence) == stamp(next) {
		memory.Prefetch(s.at(&l.in, next), bytes)
	}
}

// Backlog reports whether a sender may be many messages ahead.
func (s *Slots) Backlog() bool { return s.backlog }

// Inline reports whether a message shares its header's cache line.
func (s *Slots) Inline() bool { return s.inline }
