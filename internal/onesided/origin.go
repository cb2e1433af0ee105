package onesided

import (
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// Put is a put, a signal or both, on its way over the network. It is the agent's from Start until it is Done.
type Put struct {
	Peer int
	// Window is a call.Window's Number.
	Window, Offset, Bytes int
	Src                   uintptr
	// OnDevice is for a source that only an adapter can read. StartFromDevice sets it.
	OnDevice bool
	// Counter may be NoCounter.
	Counter int
	// Confirm makes the put last until it has landed, and not just until its source is free.
	Confirm bool

	// issued counts the bytes that the network has been given.
	issued atomic.Int64
	done   atomic.Bool
	// The put waits for the data channel's frames up to lastFrame if it has lent them its source, and for an answer.
	lent      bool
	lastFrame uint32
	answer    uint64
	source    *exposure
	next      *Put
}

// Done reports whether the put is complete.
func (p *Put) Done() bool { return p.done.Load() }

// Progress changes while a put is under way.
func (p *Put) Progress() uint64 { return uint64(p.issued.Load()) }

// origin is this rank's end of its puts to one peer.
type origin struct {
	*Agent
	peer int
	// welcome is the peer's answer to the greeting.
	welcome atomic.Uint32

	slots        backend.Slots
	messages     backend.Outbox
	queued, sent uint32
	lane         lane
	data         backend.Outbox // nil until a long put needs it

	// The puts from oldest up to unissued are with the network.
	oldest, unissued, newest *Put
	// Of the answers that this rank has asked for, so many have come. It owes the peer those of owed.
	asked, answered, owed uint64
	// unconfirmed says that something has been sent since the last question.
	unconfirmed, listed bool
	gone                <-chan struct{}
}

// originTo returns nil if the communicator has failed for want of memory.
func (a *Agent) originTo(peer int) *origin {
	if o := a.origins[peer]; o != nil {
		return o
	}
	address := a.allocate(plan.Depth * slotBytes)
	if address == 0 {
		return nil
	}
	o := &origin{Agent: a, peer: peer, slots: backend.HostSlots(address, slotBytes), lane: newLane(), gone: a.Group.Gone(peer)}
	o.queued, o.sent = backend.FirstCount(), backend.FirstCount()
	o.messages, a.origins[peer] = a.Network.Outbox(peer, messageChannel, o.slots), o
	a.running.Go(o.greet)
	return o
}

func (o *origin) list() {
	if !o.listed {
		o.listed, o.busy = true, append(o.busy, o)
	}
}

func (o *origin) add(p *Put) {
	p.issued.Store(0)
	p.done.Store(false)
	p.lent, p.answer, p.source, p.next = false, 0, nil, nil
	if p.OnDevice {
		p.source = o.exposureOf(p.Src, p.Bytes, true)
	}
	if o.oldest == nil {
		o.oldest = p
	} else {
		o.newest.next = p
	}
	if o.newest = p; o.unissued == nil {
		o.unissued = p
	}
	o.list()
}

func (o *origin) idle() bool {
	return o.oldest == nil && o.owed == 0 && o.sent == o.queued && o.lane.finished == o.lane.posted
}

// drop ends the puts to a peer that closes its communicator, and so its windows.
func (o *origin) drop() (moved bool) {
	for p := o.oldest; p != nil; p = o.oldest {
		o.oldest, moved = p.next, true
		p.done.Store(true)
	}
	o.unissued, o.owed, o.sent, o.lane.finished = nil, 0, o.queued, o.lane.posted
	return moved
}

func (o *origin) advance() (moved bool) {
	select {
	case <-o.gone: // one that was lost fails the communicator instead
		return o.Monitor.Departed(o.peer) && o.drop()
	default:
	}
	if welcome := o.welcome.Load(); welcome != accepted {
		return welcome == closing && o.drop()
	}
	for {
		moved = o.retire() || moved
		switch {
		case o.queued-o.sent == plan.Depth:
			return moved
		case o.owed > 0:
			o.send(message{Confirmed: o.owed}, 0)
			o.owed = 0
		case o.unissued == nil || !o.issue(o.unissued):
			return moved
		}
		moved = true
	}
}

// retire takes back what the network has sent.
func (o *origin) retire() (moved bool) {
	before := o.sent + o.lane.finished
	if o.sent != o.queued {
		o.sent = o.messages.Sent()
	}
	if o.lane.finished != o.lane.posted {
		o.lane.finished = o.data.Sent()
	}
	for p := o.oldest; p != o.unissued && (!p.lent || int32(o.lane.finished-p.lastFrame) >= 0) && o.answered >= p.answer; p = o.oldest {
		o.oldest, moved = p.next, true
		p.done.Store(true)
	}
	return moved || o.sent+o.lane.finished != before
}

func (o *origin) send(m message, inline int) {
	*messageAt(o.slots.At(o.queued)) = m
	o.messages.Send(0, messageRoom+inline)
	o.queued++
}

// issue sends the put's next piece if it can. There must be room for a message.
func (o *origin) issue(p *Put) bool {
	issued := int(p.issued.Load())
	bytes, from := min(p.Bytes-issued, PieceBytes), p.Src+uintptr(issued)
	m, inline := message{Window: int64(p.Window), Offset: int64(p.Offset + issued), Bytes: int64(bytes), Counter: NoCounter}, 0
	switch {
	case bytes == 0:
	case bytes <= inlineBytes && !p.OnDevice:
		reduce.Copy(unsafe.Add(memory.Pointer(o.slots.At(o.queued)), messageRoom), memory.Pointer(from), bytes)
		inline = bytes
	case o.sendData(p, from, bytes):
		m.Flags |= apart
	default:
		return false
	}
	o.unconfirmed = true
	if p.issued.Add(int64(bytes)) == int64(p.Bytes) {
		m.Counter, o.unissued = int32(p.Counter), p.next
		if p.Confirm {
			o.asked++
			m.Flags, p.answer, o.unconfirmed = m.Flags|confirm, o.asked, false
		}
	}
	o.send(m, inline)
	return true
}

func (o *origin) openLane() *lane {
	if o.data == nil {
		o.data = o.Network.Outbox(o.peer, dataChannel, o.lane.slots)
		o.lane.registrar, _ = o.data.(backend.Registrar)
	}
	return &o.lane
}

func (o *origin) sendData(p *Put, from uintptr, bytes int) bool {
	l, window := o.openLane(), p.source
	if l.full() {
		return false
	}
	if !p.OnDevice {
		window = o.exposureOf(from, bytes, false)
	}
	reaches, known := l.reaches(o.Agent, window)
	span := backend.Span{Address: from, Bytes: bytes}
	switch {
	case !known:
		return false
	case reaches:
		span.In = window.Exposed
		fallthrough
	case o.kernelCopies:
		p.lent, p.lastFrame = true, l.posted+1
	default:
		if span, known = l.nextBounce(o.Agent, bytes); !known {
			return false
		}
		reduce.Copy(memory.Pointer(span.Address), memory.Pointer(from), bytes)
		window = nil
	}
	l.post(span, window)
	o.data.Send(0, bytes)
	return true
}

// holds reports whether a put still reads the window.
func (o *origin) holds(e *exposure) bool {
	for p := o.oldest; p != nil; p = p.next {
		if p.source == e {
			return true
		}
	}
	return o.lane.holds(e)
}
