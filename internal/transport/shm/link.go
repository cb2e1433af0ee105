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

// lookAhead is how many messages beyond the next a prefetch reaches, to stay clear of the line that is polled.
const lookAhead = 2

// Link implements transport.Link. Every message has a header, whatever its protocol, so ranks that
// disagree about the protocol still find out. Counts may wrap: only differences are used.
type Link struct {
	transport *Transport
	peer      *neighbour
	out, in   queue
	// The lengths of the ordinary slots and the small ones.
	slotBytes, smallBytes int

	sent     uint64
	credited uint64 // how many of those the peer is known to have released
	released uint64

	flagged flaggedState
}

// Reserve implements transport.Link.
func (l *Link) Reserve(m *transport.Message) unsafe.Pointer {
	if !l.HasRoom(m) {
		return nil
	}
	if m.Protocol != plan.Simple {
		return l.staging(&l.flagged.outgoing)
	}
	return l.payload(&l.out, l.sent, m)
}

// HasRoom reports whether Reserve would succeed.
func (l *Link) HasRoom(m *transport.Message) bool {
	if l.isSmall(m) {
		return l.InFlightAtMost(len(l.out.headers) - 1)
	}
	return l.InFlightAtMost(plan.Depth - 1)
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
		if slot := l.payload(&l.out, l.sent, m); slot != data {
			reduce.Copy(slot, data, m.Bytes)
		}
	}
	h := &l.out.headers[l.out.index(l.sent)]
	h.signature, h.released = m.Signature, l.released
	memory.StoreRelease(&h.sequence, stamp(l.sent))
	if m.Protocol != plan.Simple {
		l.sendFlagged(m, data)
	}
	l.sent++
	l.transport.changed(l.peer)
}

// PrepareSend starts taking lines from the peer's cache, so that later simple messages like m can be
// written without waiting for them.
func (l *Link) PrepareSend(m *transport.Message) {
	next := l.sent
	if l.isSmall(m) {
		if next += lookAhead; next-l.credited >= uint64(len(l.out.headers)) {
			return
		}
		memory.PrefetchForWrite(unsafe.Pointer(&l.out.headers[l.out.index(next)]), 1)
	} else if m.OneWay {
		return // the peer may still be reading the slot
	}
	if m.Bytes > inlineBytes {
		memory.PrefetchForWrite(l.payload(&l.out, next, m), m.Bytes)
	}
}

// PrepareReceive is for a receiver that is behind its sender. It starts fetching a later message like m.
func (l *Link) PrepareReceive(m *transport.Message) {
	if !l.isSmall(m) {
		return
	}
	next := l.released + 1
	memory.Prefetch(unsafe.Pointer(&l.in.headers[l.in.index(next+lookAhead)]), 1)
	if m.Bytes > inlineBytes && atomic.LoadUint64(&l.in.headers[l.in.index(next)].sequence) == stamp(next) {
		memory.Prefetch(l.payload(&l.in, next, m), m.Bytes)
	}
}

// Receive implements transport.Link.
func (l *Link) Receive(m *transport.Message) (unsafe.Pointer, error) {
	h := &l.in.headers[l.in.index(l.released)]
	if atomic.LoadUint64(&h.sequence) != stamp(l.released) {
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
	return l.payload(&l.in, l.released, m), nil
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

func (l *Link) isSmall(m *transport.Message) bool {
	return m.OneWay && m.Bytes <= l.smallBytes && m.Protocol == plan.Simple
}

// payload returns where a simple message's data lies: a tiny one shares its header's cache line.
func (l *Link) payload(q *queue, sequence uint64, m *transport.Message) unsafe.Pointer {
	switch {
	case m.Bytes <= inlineBytes:
		return unsafe.Pointer(&q.headers[q.index(sequence)].inline)
	case l.isSmall(m):
		return unsafe.Add(q.small, q.index(sequence)*l.smallBytes)
	default:
		return unsafe.Add(q.simple, int(sequence%plan.Depth)*l.slotBytes)
	}
}
