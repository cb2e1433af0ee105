// Package trunk carries the links of many groups over one connection between two processes.
//
// The process that dialled opens the streams. A stream has no flow control, because its reader is always reading. Either end
// closes the trunk when its last stream closes. A stream that the dialler opens at that moment fails before it has carried
// anything.
package trunk

import (
	"bufio"
	"encoding/binary"
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// The kinds of frame. Each body starts with a stream's number.
const (
	openFrame = iota + 1
	dataFrame
	finishFrame
	pingFrame
	pongFrame
)

const (
	numberBytes = 8
	mostData    = 32 << 10
)

// Trunk is one end of a connection.
type Trunk struct {
	conn   net.Conn
	accept func(*Stream) // nil at the end that dialled
	heard  atomic.Uint64
	// stopping says that some stream's CloseRead waits for the connection to run dry.
	stopping atomic.Bool

	mu      sync.Mutex
	streams map[uint64]*Stream
	opened  uint64
	pinged  bool
	err     error
	// out holds the frames that wait. Of all bytes so far, queued have been put there and written have left.
	out, scratch    []byte
	queued, written uint64
	work, progress  sync.Cond
}

// New takes over a connection, for Run. At the end that did not dial, accept gets each new stream and must not block.
func New(conn net.Conn, accept func(*Stream)) *Trunk {
	t := &Trunk{conn: conn, accept: accept, streams: map[uint64]*Stream{}}
	t.work.L, t.progress.L = &t.mu, &t.mu
	return t
}

// Run moves data until the trunk ends.
func (t *Trunk) Run() {
	var writing sync.WaitGroup
	writing.Go(t.write)
	defer writing.Wait()
	in := bufio.NewReader(source{t})
	var frames wire.FrameReader
	for {
		kind, body, err := frames.Read(in, numberBytes+mostData)
		if err == nil && len(body) < numberBytes {
			err = wire.ErrMalformed
		}
		if err != nil {
			t.end(err)
			return
		}
		if opened := t.receive(kind, binary.BigEndian.Uint64(body), body[numberBytes:]); opened != nil {
			t.accept(opened)
		}
	}
}

// Open returns a new stream, or nil if the trunk has ended.
func (t *Trunk) Open() *Stream {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.err != nil {
		return nil
	}
	t.opened++
	t.queue(openFrame, t.opened, nil)
	return t.newStream(t.opened)
}

// Close ends the trunk and all its streams.
func (t *Trunk) Close() { t.end(net.ErrClosed) }

func (t *Trunk) end(cause error) {
	t.mu.Lock()
	t.fail(cause)
	t.mu.Unlock()
	// A forked child may have a copy of the descriptor, so closing alone would not tell the peer.
	if conn, ok := t.conn.(interface{ CloseWrite() error }); ok {
		_ = conn.CloseWrite()
	}
	_ = t.conn.Close()
}

func (t *Trunk) fail(cause error) {
	if t.err == nil {
		t.err = cause
	}
	for _, s := range t.streams {
		s.readable.Broadcast()
	}
	t.work.Signal()
	t.progress.Broadcast()
}

func (t *Trunk) receive(kind byte, number uint64, data []byte) (opened *Stream) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pinged = false
	t.heard.Add(1) // under the lock, so that whoever sees it and pings again is not taken for having asked already
	switch s := t.streams[number]; {
	case kind == pingFrame:
		t.queue(pongFrame, 0, nil)
	case kind == openFrame && s == nil && t.accept != nil && t.err == nil:
		return t.newStream(number)
	case s == nil: // this end has closed it
	case kind == dataFrame:
		s.in.Write(data)
		s.readable.Broadcast()
	case kind == finishFrame:
		s.dry, s.hungUp = true, true
		s.readable.Broadcast()
	}
	return nil
}

func (t *Trunk) queue(kind byte, number uint64, data []byte) {
	t.scratch = append(binary.BigEndian.AppendUint64(t.scratch[:0], number), data...)
	before := len(t.out)
	t.out = wire.AppendFrame(t.out, kind, t.scratch)
	t.queued += uint64(len(t.out) - before)
	t.work.Signal()
}

// write leaves errors to the reader, which first takes what has arrived.
func (t *Trunk) write() {
	var batch []byte
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.err == nil {
		if len(t.out) == 0 {
			t.work.Wait()
			continue
		}
		batch, t.out = t.out, batch[:0]
		t.mu.Unlock()
		_, _ = t.conn.Write(batch)
		t.mu.Lock()
		t.written += uint64(len(batch))
		t.progress.Broadcast()
	}
}

// source reads the connection. Whenever it is called, all whole frames so far have reached their streams.
type source struct{ *Trunk }

func (s source) Read(into []byte) (int, error) {
	for {
		if s.stopping.Load() {
			s.stopIfDry()
		}
		n, err := s.conn.Read(into)
		if !errors.Is(err, os.ErrDeadlineExceeded) { // which is how CloseRead wakes the reader
			return n, err
		}
		_ = s.conn.SetReadDeadline(time.Time{})
	}
}

func (t *Trunk) stopIfDry() {
	t.mu.Lock()
	defer t.mu.Unlock()
	unread := 0
	if conn, ok := t.conn.(syscall.Conn); ok {
		_ = socket.Control(conn, func(fd int) (err error) { // a socket that cannot tell has nothing
			unread, err = unix.IoctlGetInt(fd, unix.TIOCINQ)
			return err
		})
	}
	if unread > 0 {
		return
	}
	t.stopping.Store(false)
	for _, s := range t.streams {
		if s.stopping {
			s.dry = true
			s.readable.Broadcast()
		}
	}
}
