package tcp

import (
	"context"
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/plan"
)

// stream returns the link that a channel's outbox and inbox share. It has no memory but for headers.
func (t *Transport) stream(peer, channel int) *Link {
	key := [2]int{peer, channel}
	if t.streams[key] == nil {
		t.streams[key] = t.newLink(peer, channel)
		t.links = append(t.links, t.streams[key])
	}
	return t.streams[key]
}

// dial starts a stream's connection at its first use.
func (l *Link) dial() {
	if !l.started {
		l.started = true
		l.transport.connecting.Go(l.connect)
	}
}

// Connected implements backend.Backend. Streams need no driver, so they connect in the background.
func (t *Transport) Connected(context.Context) error { return nil }

// Run implements backend.Backend.
func (t *Transport) Run(loop func()) { loop() }

func bytesAt(address uintptr, bytes int) []byte {
	return unsafe.Slice((*byte)(memory.Pointer(address)), bytes)
}

type outbox struct {
	link    *Link
	slots   backend.Slots
	headers [plan.Depth][frame.HeaderBytes]byte
}

// Outbox implements backend.Backend.
func (t *Transport) Outbox(peer, channel int, slots backend.Slots) backend.Outbox {
	return &outbox{link: t.stream(peer, channel), slots: slots}
}

func (o *outbox) Send(signature uint64, bytes int) {
	l := o.link
	l.dial()
	l.transport.rouse()
	l.mu.Lock()
	defer l.mu.Unlock()
	index := l.out.next % plan.Depth
	frame.Header{Signature: signature, Bytes: bytes}.Put(o.headers[index][:])
	l.out.unsent[index] = parts{o.headers[index][:], bytesAt(o.slots.At(backend.FirstCount()+uint32(l.out.next)), bytes)}
	l.out.next++
}

func (o *outbox) Sent() uint32 {
	l := o.link
	l.mu.Lock()
	defer l.mu.Unlock()
	l.write()
	return backend.FirstCount() + uint32(l.out.first)
}

type inbox struct {
	link  *Link
	slots backend.Slots
	next  uint32
	// filled counts the bytes of the next frame that have come.
	filled int
	header [frame.HeaderBytes]byte
}

// Inbox implements backend.Backend.
func (t *Transport) Inbox(peer, channel int, slots backend.Slots) backend.Inbox {
	return &inbox{link: t.stream(peer, channel), slots: slots, next: backend.FirstCount()}
}

func (in *inbox) Receive(released uint32) (header frame.Header, ok bool) {
	l := in.link
	if l.dial(); in.next-released == plan.Depth || !in.fill(in.header[:], 0) {
		return header, false
	}
	header, err := frame.Parse(in.header[:], in.slots.SlotBytes)
	if err != nil {
		l.stopReading(l.readable.Load(), err)
	}
	if err != nil || !in.fill(bytesAt(in.slots.At(in.next), header.Bytes), frame.HeaderBytes) {
		return header, false
	}
	in.next, in.filled = in.next+1, 0
	l.transport.rouse()
	return header, true
}

// fill reports whether the part of the frame that begins at start is complete.
func (in *inbox) fill(part []byte, start int) bool {
	for in.filled < start+len(part) {
		bytes := in.link.read(part[in.filled-start:])
		if bytes == 0 {
			return false
		}
		in.filled += bytes
	}
	return true
}
