package ucx

import (
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
)

// A frame is two messages, the header and the data, so that the data can go from and to a device. Where
// it cannot, a frame with at most inlineBytes is one.
const inlineBytes = 4 << 10

// Link implements transport.Link with one tag for each direction.
type Link struct {
	transport     *Transport
	peer, channel int

	started  bool
	memory   []byte // plan.Depth slots to send from, then one to receive in
	endpoint *endpoint

	// requests holds those of each frame from sent up to queued.
	requests     [plan.Depth][2]uintptr
	sent, queued uint64
	// unmatched is roughly what UCX at the peer may be holding for want of a receive.
	unmatched int

	in incoming

	flush    uintptr
	flushing bool
}

// NewLink returns a link that costs nothing until it is used. Call it once for a peer and channel.
func (t *Transport) NewLink(peer, channel int) *Link {
	return &Link{transport: t, peer: peer, channel: channel}
}

// ready needs the lock, and reports whether the link has its memory.
func (l *Link) ready() bool {
	if t := l.transport; !l.started {
		l.started = true
		mapped, err := memory.MapPrivate((plan.Depth + 1) * frame.SlotBytes(t.MaxBytes))
		if err != nil {
			t.Broken(l.peer, err)
			return false
		}
		l.memory, l.endpoint, t.links = mapped, t.endpoint(l.peer), append(t.links, l)
	}
	return l.memory != nil
}

func (l *Link) slot(index int) []byte { return frame.Slot(l.memory, index, l.transport.MaxBytes) }

func (l *Link) nextSlot() []byte { return l.slot(int(l.queued % plan.Depth)) }

func (l *Link) tag(from, to int) uintptr {
	t := l.transport
	return uintptr(t.Peers[to].FirstTag) + uintptr(from*t.Channels+l.channel)
}

// Reserve implements transport.Link.
func (l *Link) Reserve(*transport.Message) unsafe.Pointer {
	t := l.transport
	t.mu.Lock()
	defer t.mu.Unlock()
	if !l.ready() {
		return nil
	}
	if l.reap() == plan.Depth {
		if t.progress(); l.reap() == plan.Depth {
			return nil
		}
	}
	return frame.Data(l.nextSlot())
}

// Send implements transport.Link.
func (l *Link) Send(m *transport.Message, data unsafe.Pointer) {
	own := frame.Data(l.nextSlot())
	if data != own {
		reduce.Copy(own, data, m.Bytes)
	}
	l.send(m, uintptr(own), m.Bytes == 0 || m.Bytes <= inlineBytes && !l.transport.Peers[l.peer].DeviceMemory)
}

// SendDevice is Send for data that stays the link's until Sent counts it.
func (l *Link) SendDevice(m *transport.Message, address uintptr) { l.send(m, address, m.Bytes == 0) }

// Sent returns how many frames have left their memory.
func (l *Link) Sent() uint64 {
	t := l.transport
	t.mu.Lock()
	defer t.mu.Unlock()
	if l.reap() > 0 {
		t.progress()
		l.reap()
	}
	return l.sent
}

func (l *Link) send(m *transport.Message, data uintptr, inline bool) {
	t, slot := l.transport, l.nextSlot()
	frame.Header{Signature: m.Signature, Bytes: m.Bytes}.Put(slot)
	t.mu.Lock()
	defer t.mu.Unlock()
	requests, header := &l.requests[l.queued%plan.Depth], uintptr(unsafe.Pointer(&slot[0]))
	if inline {
		requests[0] = l.post(header, frame.HeaderBytes+m.Bytes)
	} else {
		requests[0], requests[1] = l.post(header, frame.HeaderBytes), l.post(data, m.Bytes)
	}
	l.queued++
	t.drowsy = false
	t.keepTicking()
}

// post sends a message. Now and then one completes only when it is received, which keeps a sender from
// filling the receiver's memory.
func (l *Link) post(address uintptr, bytes int) (request uintptr) {
	t, send := l.transport, api.send
	if l.endpoint.failed {
		return 0
	}
	if l.unmatched += max(bytes, inlineBytes); l.unmatched > 2*plan.Depth*max(t.MaxBytes, inlineBytes) {
		send, l.unmatched = api.sendSync, 0
	}
	params := uintptr(unsafe.Pointer(&t.plain))
	return l.endpoint.started(t.frame.Call(send, l.endpoint.handle, address, uintptr(bytes), l.tag(t.Rank, l.peer), params), "send")
}

// reap returns how many frames are still on their way. On a broken link they stay so.
func (l *Link) reap() int {
	for e := l.endpoint; l.sent != l.queued; l.sent++ {
		if requests := &l.requests[l.sent%plan.Depth]; !e.finished(&requests[0], "send") || !e.finished(&requests[1], "send") || e.failed {
			break
		}
	}
	return int(l.queued - l.sent)
}

// flushed reports whether the frames that UCX has taken have reached the peer.
func (l *Link) flushed() bool {
	if t := l.transport; !l.flushing && l.queued > 0 {
		l.flushing = true
		l.flush = l.endpoint.started(t.frame.Call(api.endpointFlush, l.endpoint.handle, uintptr(unsafe.Pointer(&t.plain))), "flush")
	}
	return l.endpoint.finished(&l.flush, "flush")
}

func (l *Link) abandonRequests() {
	t, requests := l.transport, []uintptr{l.flush, l.in.request}
	if l.in.request != 0 {
		t.frame.Call(api.cancel, t.worker, l.in.request)
	}
	for _, pair := range l.requests {
		requests = append(requests, pair[:]...)
	}
	for _, request := range requests {
		if request != 0 {
			t.frame.Call(api.free, request)
		}
	}
}
