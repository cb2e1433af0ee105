package ucx

import (
	"context"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
)

// Backend is a Transport as a backend.Backend.
type Backend struct {
	*Transport
	// shared holds the link that a channel's outbox and inbox share.
	shared map[[2]int]*Link
}

// NewBackend takes over a transport.
func NewBackend(t *Transport) *Backend { return &Backend{t, map[[2]int]*Link{}} }

// Traits implements backend.Backend.
func (b *Backend) Traits() backend.Traits {
	return backend.Traits{Name: "UCX", CallsDriver: b.Self.DeviceMemory}
}

// Bytes implements backend.Backend.
func (b *Backend) Bytes() (bytes int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, l := range b.links {
		bytes += len(l.memory)
	}
	return bytes
}

// Link implements backend.Backend.
func (b *Backend) Link(peer, channel int) transport.Link { return b.NewLink(peer, channel) }

// Connected implements backend.Backend. UCX connects at the first message.
func (b *Backend) Connected(context.Context) error { return nil }

// Run implements backend.Backend.
func (b *Backend) Run(loop func()) { loop() }

func (b *Backend) queue(peer, channel int, slots backend.Slots) *queue {
	key := [2]int{peer, channel}
	if b.shared[key] == nil {
		b.shared[key] = b.NewLink(peer, channel)
	}
	return &queue{link: b.shared[key], slots: slots, next: backend.FirstCount()}
}

// Outbox implements backend.Backend.
func (b *Backend) Outbox(peer, channel int, slots backend.Slots) backend.Outbox {
	return b.queue(peer, channel, slots)
}

// Inbox implements backend.Backend.
func (b *Backend) Inbox(peer, channel int, slots backend.Slots) backend.Inbox {
	return b.queue(peer, channel, slots)
}

// queue is an outbox or an inbox.
type queue struct {
	link  *Link
	slots backend.Slots
	next  uint32
}

func (q *queue) Move(slots backend.Slots) { q.slots = slots }

func (q *queue) Send(signature uint64, bytes int) {
	// With a slot free there is room, unless the link has reported that it is broken.
	if m := (transport.Message{Signature: signature, Bytes: bytes}); q.link.Reserve(&m) != nil {
		q.link.SendDevice(&m, q.slots.At(q.next))
		q.next++
	}
}

func (q *queue) Sent() uint32 { return backend.FirstCount() + uint32(q.link.Sent()) }

func (q *queue) Receive(released uint32) (header frame.Header, ok bool) {
	l, slot := q.link, q.slots.At(q.next)
	if q.next-released == plan.Depth || !l.fetch(slot, q.slots.Room(q.next)) {
		return header, false
	}
	header = l.in.header
	if l.in.inline && header.Bytes > 0 { // from a host engine, which never sends so to device memory
		reduce.Copy(memory.Pointer(slot), frame.Data(l.slot(plan.Depth)), header.Bytes)
	}
	l.Release()
	q.next++
	return header, true
}
