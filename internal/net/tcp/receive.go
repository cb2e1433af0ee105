package tcp

import (
	"io"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

// peekBytes lets one read fetch a small frame whose length is not known.
const peekBytes = 2 << 10

// Receive implements transport.Link.
func (l *Link) Receive(m *transport.Message) (unsafe.Pointer, error) {
	header, ok := l.header(m.Bytes)
	if !ok {
		return nil, nil
	}
	if err := header.Match(m); err != nil || !l.complete() {
		return nil, err
	}
	return unsafe.Pointer(unsafe.SliceData(l.in.Data())), nil
}

// ReceiveInto implements transport.DirectLink.
func (l *Link) ReceiveInto(m *transport.Message, dst unsafe.Pointer) (bool, error) {
	header, ok := l.header(0)
	if !ok {
		return false, nil
	}
	if err := header.Match(m); err != nil {
		return false, err
	}
	for {
		room := l.in.Divert(unsafe.Slice((*byte)(dst), m.Bytes))
		if len(room) == 0 {
			return true, nil
		}
		bytes := l.read(room)
		if bytes == 0 {
			return false, nil
		}
		l.in.Diverted(bytes)
	}
}

// Peek returns the next frame, whatever it is, once it is all there.
func (l *Link) Peek() (signature uint64, data []byte, ok bool) {
	header, ok := l.header(peekBytes)
	if !ok || !l.complete() {
		return 0, nil, false
	}
	return header.Signature, l.in.Data(), true
}

// Release implements transport.Link.
func (l *Link) Release() {
	l.in.Release()
	l.transport.drowsy = false
}

func (l *Link) header(guess int) (header frame.Header, ok bool) {
	for l.ready() {
		header, ok, err := l.in.Header()
		if err != nil {
			l.stopReading(l.readable.Load(), err)
		}
		if ok || err != nil || !l.fill(guess) {
			return header, ok
		}
	}
	return header, false
}

func (l *Link) complete() bool {
	for l.in.Missing() > 0 {
		if !l.fill(0) {
			return false
		}
	}
	return true
}

func (l *Link) fill(guess int) bool {
	bytes := l.read(l.in.Room(guess))
	l.in.Filled(bytes)
	return bytes > 0
}

func (l *Link) read(room []byte) int {
	socket := l.readable.Load()
	if socket == noSocket {
		return 0
	}
	bytes, errno := receive(int(socket), room)
	switch {
	case bytes > 0:
		l.heard = true
	case errno == 0:
		l.stopReading(socket, io.EOF)
	case errno != unix.EAGAIN && errno != unix.EINTR:
		l.stopReading(socket, errno)
	case l.transport.drowsy:
		l.watchForData()
	}
	return bytes
}

func (l *Link) stopReading(socket int32, cause error) {
	if socket == noSocket {
		return
	}
	l.readable.Store(noSocket)
	if t := l.transport; l.dials() && !l.heard {
		l.heard = true // so that a parting stream is looked for only once
		t.connecting.Go(func() { l.acceptParting(cause) })
	} else {
		l.broken(cause)
	}
}

// discard empties the socket, for good: the decoder's slot is overwritten.
func (l *Link) discard() {
	const mostReads = 64
	room := frame.Slot(l.memory, plan.Depth, l.transport.MaxBytes)
	for range mostReads {
		if l.read(room) == 0 {
			return
		}
	}
}
