package shm

import (
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

// Link implements transport.Link. Every message has a header, whatever its protocol, so ranks that
// disagree about the protocol still find out. Counts may wrap: only differences are used.
type Link struct {
	transport *Transport
	peer      *neighbour
	doorbell  *doorbell // the peer's
	out, in   queue

	sent     uint64
	credited uint64 // how many of those the peer is known to have released
	released uint64

	spares  spares
	filler  filler
	flagged flaggedState
}

// Reserve implements transport.Link.
func (l *Link) Reserve(m *transport.Message) unsafe.Pointer {
	slots := l.SlotsFor(m)
	if !l.HasRoom(slots) {
		return nil
	}
	if m.Protocol != plan.Simple {
		return l.staging(&l.flagged.outgoing)
	}
	if m.Mutual && !slots.inline {
		l.UseSpare()
	}
	return l.Outgoing(slots)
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
	if m.Protocol != plan.Simple {
		l.announce(m.Signature)
		l.sendFlagged(m, data)
		l.sent++
	} else {
		if slots := l.SlotsFor(m); l.Outgoing(slots) != data {
			l.Fill(slots, data, m.Bytes)
		}
		l.Post(m.Signature)
	}
	l.transport.changed(l.peer)
}

// Receive implements transport.Link.
func (l *Link) Receive(m *transport.Message) (unsafe.Pointer, error) {
	if !l.Arrived() {
		return nil, nil
	}
	if got := l.Open(); health.Checked && got != m.Signature {
		return nil, &transport.SignatureError{Got: got, Want: m.Signature}
	}
	if m.Protocol != plan.Simple {
		return l.receiveFlagged(m), nil
	}
	return l.Incoming(l.SlotsFor(m)), nil
}

// Release implements transport.Link.
func (l *Link) Release() {
	l.flagged.release()
	l.Drop()
	l.transport.changed(l.peer)
}

// Withdraw tells the peer that what it reads from this rank's buffers for a call is no longer the call's data.
func (l *Link) Withdraw(signature uint64) { l.in.withdrawn.Store(signature) }

// Withdrawn reports whether the peer has called Withdraw.
func (l *Link) Withdrawn(signature uint64) bool {
	return l.out.withdrawn.Load() == signature
}
