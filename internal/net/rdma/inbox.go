package rdma

import (
	"fmt"
	"sync/atomic"

	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/plan"
)

// inbox is the receiving end. A frame is received, then flushed if its slot needs that, and has then arrived. The rank
// holds those from released up to arrived, and every other slot has its receives posted.
type inbox struct {
	end
	// awaited is one past the frame that the rank last polled for in vain.
	arrived, released, awaited atomic.Uint32
	frames                     [plan.Depth]frame.Header
	// taken belongs to the rank.
	taken uint32

	receiver adapter.Receiver
	received uint32
	flushes  [plan.Depth]adapter.Request
}

func (t *Transport) inbox(k key) *inbox {
	t.tables.Lock()
	defer t.tables.Unlock()
	if first := firstOf(t.reclaimed.taken, k); t.inboxes[k] == nil {
		in := &inbox{taken: first, received: first}
		in.init(t, k, first)
		in.arrived.Store(first)
		in.released.Store(first)
		in.awaited.Store(first)
		t.inboxes[k], t.all = in, append(t.all, in)
	}
	return t.inboxes[k]
}

// Inbox implements backend.Backend.
func (t *Transport) Inbox(peer, channel int, slots backend.Slots) backend.Inbox {
	in := t.inbox(key{peer, channel})
	if slots.Spans != nil {
		in.released.Store(backend.FirstCount() - plan.Depth)
	}
	t.attachLent(in, slots)
	return in
}

func (in *inbox) Receive(released uint32) (header frame.Header, ok bool) {
	in.release(released)
	if header, ok = in.peek(); ok {
		in.taken++
		in.t.rouse()
	}
	return header, ok
}

func (in *inbox) release(released uint32) {
	if in.released.Load() != released {
		in.released.Store(released)
		in.t.drive(in, true)
	}
}

// peek returns the first frame that the rank has not taken.
func (in *inbox) peek() (header frame.Header, ok bool) {
	if in.arrived.Load() == in.taken {
		changed := in.awaited.Load() != in.taken+1
		if changed {
			in.awaited.Store(in.taken + 1)
		}
		if in.t.drive(in, changed); in.arrived.Load() == in.taken {
			return header, false
		}
	}
	return in.frames[in.taken%plan.Depth], true
}

func (in *inbox) settle() bool {
	if slots := in.slots.Load(); in.peerHasLeft() || slots != nil && slots.Spans != nil {
		return true
	}
	in.t.attachOwn(in) // no kernel will bring slots any more
	in.taken = in.arrived.Load()
	in.release(in.taken)
	in.peek()
	return true
}

// postable returns one past the last message that has a free slot.
func (in *inbox) postable() uint32 { return 2 * (in.released.Load() + plan.Depth) }

// dormant keeps a connection that its peer has closed from being touched, which plugins would warn of, unless the rank
// asks for what is still in it.
func (in *inbox) dormant() bool {
	return in.broken.Load() || in.awaited.Load() != in.arrived.Load()+1 && in.peerHasLeft()
}

func (in *inbox) needs() need {
	switch arrived := in.arrived.Load(); {
	case in.hasChores():
		return retry
	case in.dormant(), in.receiver != nil && in.slots.Load() == nil:
		return nothing
	case !in.registered || in.posted != in.postable():
		return retry
	case arrived != in.received || in.awaited.Load() == arrived+1 && in.done != in.posted:
		return completion
	}
	return nothing
}

func (in *inbox) advance() (moved bool) {
	if moved = in.doChores(); in.dormant() || !in.accept() || !in.register() {
		return moved
	}
	slots, before := in.slots.Load(), in.posted+in.done+in.arrived.Load()
	// What has come is taken first, because posting may find that the sender has closed the connection.
	for bytes, ok := in.completed(); ok; bytes, ok = in.completed() {
		in.check(in.take(bytes, slots))
	}
	in.publish()
	for in.posted != in.postable() && !in.broken.Load() {
		region, address, isHeader := in.place()
		room := slots.Room(in.posted / 2)
		if isHeader {
			room = frame.HeaderBytes
		}
		if in.broken.Load() || !in.started(in.receiver.Receive(region, address, room)) {
			break
		}
	}
	return moved || in.posted+in.done+in.arrived.Load() != before
}

// take looks at the message that has just been completed.
func (in *inbox) take(bytes int, slots *backend.Slots) (err error) {
	index := in.received % plan.Depth
	header := &in.frames[index]
	switch isHeader := in.done%2 == 1; {
	case isHeader && bytes != frame.HeaderBytes:
		return fmt.Errorf("a frame's header had %d bytes", bytes)
	case isHeader:
		*header, err = frame.Parse(in.header(in.received), slots.Room(in.received))
		return err
	case bytes != header.Bytes:
		return fmt.Errorf("a frame announced %d bytes, but had %d", header.Bytes, bytes)
	}
	if region, needsFlush := in.regionOf(slots, in.received); needsFlush && bytes > 0 {
		if in.flushes[index], err = in.receiver.Flush(region, slots.At(in.received), bytes); err != nil {
			return err
		}
	}
	in.received++
	return nil
}

// publish lets the rank have the frames whose flush is over.
func (in *inbox) publish() {
	for number := in.arrived.Load(); number != in.received; number++ {
		if flush := &in.flushes[number%plan.Depth]; *flush != 0 {
			if done, _, err := in.conn.Test(*flush); !in.check(err) || !done {
				return
			}
			*flush = 0
		}
		in.arrived.Store(number + 1)
	}
}

// accept reports whether the connection is made.
func (in *inbox) accept() bool {
	if in.receiver != nil {
		return true
	}
	if in.listener == nil {
		listener, handle, err := in.t.network.Listen(in.t.traits.Index)
		if err != nil {
			in.refuse(in.t.blame(err, "check its port, and that ulimit -l and ulimit -n leave room for more connections"))
			return false
		}
		in.listener = listener
		in.t.post(&in.end, note{Offers: true, Handle: handle})
	}
	receiver, err := in.listener.Accept()
	if !in.check(err) || receiver == nil {
		return false
	}
	listener := in.listener
	in.receiver, in.conn, in.listener = receiver, receiver, nil
	return in.check(listener.Close())
}
