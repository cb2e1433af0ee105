package shm

import (
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
)

// Link implements transport.Link. Every message has a header, whatever its protocol, so ranks that
// disagree about the protocol still find out. Counts may wrap: only differences are used.
type Link struct {
	transport *Transport
	peer      *neighbour
	out, in   queue

	sent     uint64
	credited uint64 // how many of those the peer is known to have released
	released uint64

	flagged flaggedState
}

// Reserve implements transport.Link.
func (l *Link) Reserve(m *transport.Message) unsafe.Pointer {
	if !l.InFlightAtMost(plan.Depth - 1) {
		return nil
	}
	if m.Protocol != plan.Simple {
		return l.staging(&l.flagged.outgoing)
	}
	return l.payload(&l.out, l.sent, m.Bytes)
}

// InFlightAtMost reports whether the peer has released all but the last n messages. What the peer
// wrote into a simple message before releasing it can then be read, until Reserve returns it again.
func (l *Link) InFlightAtMost(n int) bool {
	if l.sent-l.credited > uint64(n) {
		l.credited = atomic.LoadUint64(&l.out.released)
	}
	return l.sent-l.credited <= uint64(n)
}

// Send implements transport.Link.
func (l *Link) Send(m *transport.Message, data unsafe.Pointer) {
	if m.Protocol == plan.Simple {
		if slot := l.payload(&l.out, l.sent, m.Bytes); slot != data {
			reduce.Copy(slot, data, m.Bytes)
		}
	}
	h := &l.out.headers[l.sent%plan.Depth]
	h.signature, h.released = m.Signature, l.released
	memory.StoreRelease(&h.sequence, l.sent+1)
	if m.Protocol != plan.Simple {
		l.sendFlagged(m, data)
	}
	l.sent++
	l.transport.changed(l.peer)
}

// Prefetch starts taking the next slot's lines from the peer's cache, so that a simple message of the
// given length can later be written without waiting for them.
func (l *Link) Prefetch(bytes int) {
	if bytes > len(header{}.inline) {
		memory.PrefetchForWrite(l.payload(&l.out, l.sent, bytes), bytes)
	}
}

// Receive implements transport.Link.
func (l *Link) Receive(m *transport.Message) (unsafe.Pointer, error) {
	h := &l.in.headers[l.released%plan.Depth]
	if atomic.LoadUint64(&h.sequence) != l.released+1 {
		return nil, nil
	}
	if health.Checked && h.signature != m.Signature {
		return nil, &transport.SignatureError{Got: h.signature, Want: m.Signature}
	}
	if int64(h.released-l.credited) > 0 {
		l.credited = h.released
	}
	if m.Protocol != plan.Simple {
		return l.receiveFlagged(m), nil
	}
	return l.payload(&l.in, l.released, m.Bytes), nil
}

// Release implements transport.Link.
func (l *Link) Release() {
	l.flagged.release()
	l.released++
	memory.StoreRelease(&l.in.released, l.released)
	l.transport.changed(l.peer)
}

// Withdraw tells the peer that what it reads from this rank's buffers for a call is no longer the call's data.
func (l *Link) Withdraw(signature uint64) { l.in.withdrawn.Store(signature) }

// Withdrawn reports whether the peer has called Withdraw.
func (l *Link) Withdrawn(signature uint64) bool {
	return l.out.withdrawn.Load() == signature
}

// payload returns where a simple message's data lies: a tiny one shares its header's cache line.
func (l *Link) payload(q *queue, sequence uint64, bytes int) unsafe.Pointer {
	slot := int(sequence % plan.Depth)
	if inline := &q.headers[slot].inline; bytes <= len(inline) {
		return unsafe.Pointer(inline)
	}
	return unsafe.Add(q.simple, slot*l.transport.geometry.slotBytes)
}
