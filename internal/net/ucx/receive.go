package ucx

import (
	"fmt"
	"unsafe"

	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

// incoming is the frame that is arriving.
type incoming struct {
	stage   stage
	request uintptr
	header  frame.Header
	inline  bool // the data came with the header
}

type stage uint8

const (
	awaitingHeader stage = iota
	awaitingData
	complete
	broken
)

// Receive implements transport.Link.
func (l *Link) Receive(m *transport.Message) (unsafe.Pointer, error) {
	if !l.fetch(0, l.transport.MaxBytes) {
		return nil, nil
	}
	if err := l.in.header.Match(m); err != nil {
		return nil, err
	}
	return frame.Data(l.slot(plan.Depth)), nil
}

// Peek returns the next frame, whatever it is, once it is all there.
func (l *Link) Peek() (signature uint64, data []byte, ok bool) {
	if !l.fetch(0, l.transport.MaxBytes) {
		return 0, nil, false
	}
	return l.in.header.Signature, l.data(), true
}

// Release implements transport.Link.
func (l *Link) Release() {
	t := l.transport
	t.mu.Lock()
	defer t.mu.Unlock()
	l.in.stage, t.drowsy = awaitingHeader, false
}

func (l *Link) data() []byte { return l.slot(plan.Depth)[frame.HeaderBytes:][:l.in.header.Bytes] }

// fetch reports whether the frame is complete. Data that comes by itself goes to the address, if there is one.
func (l *Link) fetch(address uintptr, room int) bool {
	t, in := l.transport, &l.in
	t.mu.Lock()
	defer t.mu.Unlock()
	if !l.ready() {
		return false
	}
	slot := l.slot(plan.Depth)
	if in.stage == awaitingHeader {
		if bytes, ok := l.await(uintptr(unsafe.Pointer(&slot[0])), len(slot)); ok {
			l.takeHeader(slot[:bytes], room)
		}
	}
	if in.stage == awaitingData {
		if address == 0 {
			address = uintptr(frame.Data(slot))
		}
		if bytes, ok := l.await(address, in.header.Bytes); ok && bytes == in.header.Bytes {
			in.stage = complete
		} else if ok {
			l.stopReading(fmt.Errorf("a frame announced %d bytes, but had %d", in.header.Bytes, bytes))
		}
	}
	return in.stage == complete
}

func (l *Link) takeHeader(message []byte, room int) {
	header, inline, err := frame.ParseMessage(message, min(room, l.transport.MaxBytes))
	l.in.header, l.in.inline = header, inline
	switch {
	case err != nil:
		l.stopReading(err)
	case inline:
		l.in.stage = complete
	default:
		l.in.stage = awaitingData
	}
}

// await posts a receive unless there is one, and returns the message's length once it has come.
func (l *Link) await(address uintptr, room int) (bytes int, ok bool) {
	t, in := l.transport, &l.in
	if in.request == 0 {
		const wholeTag = ^uintptr(0)
		params := uintptr(unsafe.Pointer(&t.deferred))
		result := t.frame.Call(api.receive, t.worker, address, uintptr(room), l.tag(l.peer, t.Rank), wholeTag, params)
		if cause := failure(result); cause != 0 {
			l.stopReading(cause.explain("receive"))
			return 0, false
		}
		in.request = result
	}
	info := uintptr(unsafe.Pointer(&t.received))
	outcome := t.call(api.receiveTest, in.request, info)
	if outcome == inProgress {
		t.progress()
		if outcome = t.call(api.receiveTest, in.request, info); outcome == inProgress {
			return 0, false
		}
	}
	t.frame.Call(api.free, in.request)
	in.request = 0
	t.keepTicking() // the sender may be owed an acknowledgement
	if outcome != 0 {
		l.stopReading(outcome.explain("receive"))
	}
	return int(t.received.bytes), outcome == 0
}

func (l *Link) stopReading(cause error) {
	l.in.stage = broken
	l.transport.Broken(l.peer, cause)
}
