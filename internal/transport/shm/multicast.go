package shm

// A multicast queue has one writer, and all the other ranks read it. Data that every peer needs is then written once.
//
// All ranks count the same steps, whether they post in them or not. In step n a rank may post one message, in slot n of
// its own queue, and may read the messages that others post in step n. There are two invariants:
//
//  1. A rank posts in step n, or publishes n as its released count, only when it has finished reading all earlier steps.
//  2. A rank writes a slot only when every rank has finished with the last step that could have used that slot.
//
// By the first, a step in which all ranks post frees the earlier slots with no further traffic.
//
//	writer                                  each reader
//	Laggard: reads the released counts  <-  Release, of an earlier step
//	Outgoing: fills the slot
//	Post: stores the header             ->  Arrived, then Open: reads the slot
//	Next                                    Next, then Release

import (
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/memory"
)

// Multicast is one rank's view of the multicast queues of its host. Like a Link's steps, its methods wake nobody.
// Counts may wrap: only differences are used.
type Multicast struct {
	transport *Transport
	all       []queue // by writer
	own       queue
	places
	filler filler
	step   uint64
	// credited is a step that every rank is known to have reached.
	credited uint64
}

func newMulticast(t *Transport, segment []byte, rank int) *Multicast {
	m := &Multicast{transport: t, step: call.FirstCount, credited: call.FirstCount}
	for writer := range t.geometry.Ranks {
		m.all = append(m.all, t.geometry.multicastQueue(segment, writer))
	}
	m.own = m.all[rank]
	m.place(t.geometry.ofMulticast())
	return m
}

// Multicast returns nil if the geometry has no multicast queues.
func (t *Transport) Multicast() *Multicast { return t.multicast }

// Capacity returns the most data in one message.
func (m *Multicast) Capacity() int { return multicastSlots * m.transport.geometry.slotBytes }

// SlotsFor returns the place of a message. It is one-way if no other rank posts in its step.
func (m *Multicast) SlotsFor(bytes int, oneWay bool) *Slots { return m.find(bytes, oneWay) }

// Laggard returns a rank that may still be reading the slot for this step's message, or -1 if that slot is free.
func (m *Multicast) Laggard(s *Slots) int {
	if m.step-m.credited <= uint64(s.window) {
		return -1
	}
	slowest, most := -1, uint64(0)
	for rank := range m.all {
		if q := &m.all[rank]; q.control != m.own.control {
			if behind := m.step - atomic.LoadUint64(&q.released); behind > most {
				slowest, most = rank, behind
			}
		}
	}
	if m.credited = m.step - most; most <= uint64(s.window) {
		return -1
	}
	return slowest
}

// Outgoing returns the slot for this step's message.
func (m *Multicast) Outgoing(s *Slots) unsafe.Pointer { return s.at(&m.own, m.step) }

// Fill copies a message into that slot.
func (m *Multicast) Fill(s *Slots, data unsafe.Pointer, bytes int) {
	m.filler.fill(m.Outgoing(s), data, bytes)
}

// Post shows that slot to the other ranks.
func (m *Multicast) Post(signature uint64) {
	h := m.own.header(m.step)
	h.signature = signature
	memory.StoreRelease(&h.sequence, stamp(m.step))
}

// PreparePost starts taking the lines of a later message from the caches of the ranks that read them last.
func (m *Multicast) PreparePost(s *Slots, bytes int) {
	s.prepareWrite(&m.own, m.step+1, m.credited, m.filler.cachedBytes(bytes))
}

// Arrived reports whether a rank has posted in this step.
func (m *Multicast) Arrived(rank int) bool {
	return atomic.LoadUint64(&m.all[rank].header(m.step).sequence) == stamp(m.step)
}

// FetchHeaders loads every rank's header for this step. No branch separates the loads, so their cache misses overlap.
func (m *Multicast) FetchHeaders() {
	for i := range m.all {
		atomic.LoadUint64(&m.all[i].header(m.step).sequence)
	}
}

// AllHavePosted notes that every rank's message of this step has arrived, which frees the slots of earlier steps.
func (m *Multicast) AllHavePosted() { m.credited = m.step }

// Open returns the signature and the data of a message that has arrived.
func (m *Multicast) Open(rank int, s *Slots) (signature uint64, data unsafe.Pointer) {
	q := &m.all[rank]
	return q.header(m.step).signature, s.at(q, m.step)
}

// PrepareRead starts fetching a writer's next message, for a reader that may be behind it.
func (m *Multicast) PrepareRead(rank int, s *Slots, bytes int) {
	s.prepareRead(&m.all[rank], m.step+1, bytes)
}

// Next ends a step. Its messages stay valid until this rank calls Post or Release.
func (m *Multicast) Next() { m.step++ }

// Release says that this rank has finished with all earlier steps.
func (m *Multicast) Release() { memory.StoreRelease(&m.own.released, m.step) }

// Changed has the transport's next Flush wake every peer.
func (m *Multicast) Changed() {
	t := m.transport
	for i := 0; i < len(t.links); i += t.geometry.Channels {
		if peer := t.links[i].peer; peer != nil {
			t.changed(peer)
		}
	}
}
