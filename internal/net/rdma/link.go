package rdma

import (
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
)

// link implements transport.Link on an outbox and an inbox with slots of their own. Each is nil until it is used.
type link struct {
	t *Transport
	key
	out *outbox
	in  *inbox
}

// Link implements backend.Backend.
func (t *Transport) Link(peer, channel int) transport.Link {
	return &link{t: t, key: key{peer, channel}}
}

func (l *link) Reserve(*transport.Message) unsafe.Pointer {
	if l.out == nil {
		l.out = l.t.outbox(l.key)
		l.t.attachOwn(l.out)
	}
	slots, queued := l.out.slots.Load(), l.out.queued.Load()
	if slots == nil || queued-l.out.sent.Load() == plan.Depth && queued-l.out.Sent() == plan.Depth {
		return nil
	}
	return memory.Pointer(slots.At(queued))
}

func (l *link) Send(m *transport.Message, data unsafe.Pointer) {
	if slot := l.Reserve(m); data != slot {
		reduce.Copy(slot, data, m.Bytes)
	}
	l.out.Send(m.Signature, m.Bytes)
}

func (l *link) Receive(m *transport.Message) (unsafe.Pointer, error) {
	if l.in == nil {
		l.in = l.t.inbox(l.key)
		l.t.attachOwn(l.in)
	}
	header, ok := l.in.peek()
	if !ok {
		return nil, nil
	}
	if err := header.Match(m); err != nil {
		return nil, err
	}
	return memory.Pointer(l.in.slots.Load().At(l.in.taken)), nil
}

func (l *link) Release() {
	l.in.taken++
	l.t.rouse()
	l.in.release(l.in.taken)
}
