package tcp

import (
	"io"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/transport"
)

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

// Release implements transport.Link.
func (l *Link) Release() {
	l.in.Release()
	l.transport.rouse()
}

func (l *Link) header(guess int) (header frame.Header, ok bool) {
	for l.ready() {
		header, ok, err := l.in.Header()
		if err != nil {
			l.stopReading(err)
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
	if l.readable.Load() == noSocket {
		return 0
	}
	bytes, errno := 0, unix.EAGAIN
	l.reading.Lock()
	if socket := l.readable.Load(); socket != noSocket {
		bytes, errno = receive(int(socket), room)
	}
	if bytes > 0 {
		l.received.Add(uint64(bytes))
	}
	l.reading.Unlock()
	switch {
	case bytes > 0:
		l.heard = true
	case errno == 0:
		l.stopReading(io.EOF)
	case errno != unix.EAGAIN && errno != unix.EINTR:
		l.stopReading(errno)
	case l.transport.drowsy.Load():
		l.watchForData()
	}
	return bytes
}

func (l *Link) stopReading(cause error) {
	if l.readable.Swap(noSocket) == noSocket {
		return
	}
	if t := l.transport; l.dials() && !l.heard {
		l.heard = true // so that a parting stream is looked for only once
		t.connecting.Go(func() { l.acceptParting(cause) })
	} else {
		l.broken(cause)
	}
}

// discard empties the socket, for good.
func (l *Link) discard() {
	const mostReads, wasteBytes = 256, 64 << 10
	t := l.transport
	if t.waste == nil {
		t.waste = make([]byte, wasteBytes)
	}
	for range mostReads {
		if l.read(t.waste) == 0 {
			return
		}
	}
}
