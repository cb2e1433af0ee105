package trunk

import (
	"bytes"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"time"
)

// Stream is a net.Conn inside a trunk, whose lock guards it. When the trunk ends, its reader gets what has arrived and
// then the trunk's error.
type Stream struct {
	trunk    *Trunk
	number   uint64
	in       bytes.Buffer
	readable sync.Cond
	deadline *time.Timer
	// dry says that nothing more will arrive, and hungUp that the peer has said so.
	dry, hungUp                         bool
	stopping, finished, closed, expired bool
}

func (t *Trunk) newStream(number uint64) *Stream {
	s := &Stream{trunk: t, number: number}
	s.readable.L, t.streams[number] = &t.mu, s
	return s
}

func (s *Stream) Read(into []byte) (int, error) {
	s.trunk.mu.Lock()
	defer s.trunk.mu.Unlock()
	for {
		switch err := s.interruption(); {
		case err != nil:
			return 0, err
		case s.in.Len() > 0:
			return s.in.Read(into)
		case s.dry:
			return 0, io.EOF
		case s.trunk.err != nil:
			return 0, s.trunk.err
		}
		s.readable.Wait()
	}
}

// Write returns once the kernel has the data, so that it outlives the process.
func (s *Stream) Write(data []byte) (int, error) {
	t := s.trunk
	t.mu.Lock()
	defer t.mu.Unlock()
	if s.finished {
		return 0, net.ErrClosed
	}
	for part := range slices.Chunk(data, mostData) {
		t.queue(dataFrame, s.number, part)
	}
	for end := t.queued; t.written < end; t.progress.Wait() {
		if err := s.interruption(); err != nil {
			return 0, err
		}
		if t.err != nil {
			return 0, t.err
		}
	}
	return len(data), nil
}

func (s *Stream) interruption() error {
	switch {
	case s.closed:
		return net.ErrClosed
	case s.expired:
		return os.ErrDeadlineExceeded
	}
	return nil
}

// change wakes whoever waits on the stream.
func (s *Stream) change(apply func()) error {
	s.trunk.mu.Lock()
	defer s.trunk.mu.Unlock()
	apply()
	s.readable.Broadcast()
	s.trunk.progress.Broadcast()
	return nil
}

// CloseWrite tells the peer that nothing more will come.
func (s *Stream) CloseWrite() error {
	return s.change(func() {
		if !s.finished {
			s.finished = true
			s.trunk.queue(finishFrame, s.number, nil)
		}
	})
}

// CloseRead ends the stream after what this host has already received.
func (s *Stream) CloseRead() error {
	return s.change(func() {
		s.stopping = true
		s.trunk.stopping.Store(true)
		_ = s.trunk.conn.SetReadDeadline(time.Unix(1, 0)) // if it is closed, the stream has ended anyway
	})
}

// Close also closes the trunk, if this is its last stream.
func (s *Stream) Close() error {
	t, last := s.trunk, false
	_, _ = s.CloseWrite(), s.SetDeadline(time.Time{})
	_ = s.change(func() {
		delete(t.streams, s.number)
		if s.closed, last = true, len(t.streams) == 0; last {
			t.fail(net.ErrClosed)
		}
	})
	if last {
		t.Close()
	}
	return nil
}

// SetDeadline applies to reads and writes.
func (s *Stream) SetDeadline(deadline time.Time) error {
	return s.change(func() {
		if s.deadline != nil {
			s.deadline.Stop()
		}
		if s.deadline, s.expired = nil, false; deadline.IsZero() {
			return
		}
		var timer *time.Timer
		timer = time.AfterFunc(time.Until(deadline), func() {
			_ = s.change(func() { s.expired = s.expired || s.deadline == timer })
		})
		s.deadline = timer
	})
}

// SetReadDeadline is SetDeadline.
func (s *Stream) SetReadDeadline(deadline time.Time) error { return s.SetDeadline(deadline) }

// SetWriteDeadline is SetDeadline.
func (s *Stream) SetWriteDeadline(deadline time.Time) error { return s.SetDeadline(deadline) }

// LocalAddr is the trunk's.
func (s *Stream) LocalAddr() net.Addr { return s.trunk.conn.LocalAddr() }

// RemoteAddr is the trunk's.
func (s *Stream) RemoteAddr() net.Addr { return s.trunk.conn.RemoteAddr() }

// MayBeReset reports whether the stream's end could be the network's doing, and not the peer's.
func (s *Stream) MayBeReset() bool {
	s.trunk.mu.Lock()
	defer s.trunk.mu.Unlock()
	_, overTCP := s.trunk.conn.(*net.TCPConn)
	return overTCP && !s.hungUp
}

// Heard counts what has come from the peer's process, on any stream of the trunk.
func (s *Stream) Heard() uint64 { return s.trunk.heard.Load() }

// Ping makes the peer's process send something, unless another stream has asked already.
func (s *Stream) Ping() {
	t := s.trunk
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.pinged {
		t.pinged = true
		t.queue(pingFrame, 0, nil)
	}
}
