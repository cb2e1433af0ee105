package tcp

import (
	"context"
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/plan"
)

// MostStreams is the most that a channel can keep busy. Its messages take turns on them.
const MostStreams = plan.Depth

// streamTags is the distance between the tags of a channel's streams.
const streamTags = 1 << 24

// streamsOf returns the links that a channel's outbox and inbox share. They have no memory.
func (t *Transport) streamsOf(peer, channel int) []*Link {
	key := [2]int{peer, channel}
	for i := len(t.streams[key]); i < t.Streams; i++ {
		l := t.newLink(peer, channel)
		l.tag += uint64(i) * streamTags
		t.streams[key], t.links = append(t.streams[key], l), append(t.links, l)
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

// turns is what an outbox and an inbox share: the streams that messages take in turn. Their counts start at zero, and do not
// wrap.
type turns struct {
	links []*Link
	slots backend.Slots
}

func (t *turns) link(count uint) *Link { return t.links[count%uint(len(t.links))] }

// Move implements backend.Movable.
func (t *turns) Move(slots backend.Slots) { t.slots = slots }

func number(count uint) uint32 { return backend.FirstCount() + uint32(count) }

type outbox struct {
	turns
	queued, sent uint
	headers      [plan.Depth][frame.HeaderBytes]byte
}

// Outbox implements backend.Backend.
func (t *Transport) Outbox(peer, channel int, slots backend.Slots) backend.Outbox {
	return &outbox{turns: turns{t.streamsOf(peer, channel), slots}}
}

func (o *outbox) Send(signature uint64, bytes int) {
	l, header := o.link(o.queued), o.headers[o.queued%plan.Depth][:]
	frame.Header{Signature: signature, Bytes: bytes}.Put(header)
	l.dial()
	l.transport.rouse()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.out.unsent[l.out.next%plan.Depth] = parts{header, bytesAt(o.slots.At(number(o.queued)), bytes)}
	l.out.next++
	o.queued++
}

func (o *outbox) Sent() uint32 {
	streams, oldest := uint(len(o.links)), o.queued
	for count := o.sent; count < min(o.queued, o.sent+streams); count++ {
		l := o.link(count)
		l.mu.Lock()
		l.write()
		oldest = min(oldest, l.out.first*streams+count%streams)
		l.mu.Unlock()
	}
	o.sent = oldest
	return number(o.sent)
}

type inbox struct {
	turns
	received uint
	// filled counts the bytes of the next frame that have come.
	filled int
	header [frame.HeaderBytes]byte
}

// Inbox implements backend.Backend.
func (t *Transport) Inbox(peer, channel int, slots backend.Slots) backend.Inbox {
	return &inbox{turns: turns{t.streamsOf(peer, channel), slots}}
}

func (in *inbox) Receive(released uint32) (header frame.Header, ok bool) {
	l, next := in.link(in.received), number(in.received)
	if l.dial(); next-released == plan.Depth || !in.fill(l, in.header[:], 0) {
		return header, false
	}
	header, err := frame.Parse(in.header[:], in.slots.Room(next))
	if err != nil {
		l.stopReading(err)
	}
	if err != nil || !in.fill(l, bytesAt(in.slots.At(next), header.Bytes), frame.HeaderBytes) {
		return header, false
	}
	in.received, in.filled = in.received+1, 0
	l.transport.rouse()
	return header, true
}

// fill reports whether the part of the frame that begins at start is complete.
func (in *inbox) fill(l *Link, part []byte, start int) bool {
	for in.filled < start+len(part) {
		bytes := l.read(part[in.filled-start:])
		if bytes == 0 {
			return false
		}
		in.filled += bytes
	}
	return true
}
