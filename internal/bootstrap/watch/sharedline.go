package watch

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
)

// Two processes need one lifeline, however many groups they share. Each group still dials, and names the lifeline that
// its process has. The far end answers with that number if it still holds it, and counts one more user; otherwise it
// holds the new connection, under a new number. So no group ever depends on a lifeline that is being let go.

// held has the lifelines that other processes have dialled to this one, by number.
var held = struct {
	sync.Mutex
	lines map[uint64]*heldLine
}{lines: map[uint64]*heldLine{}}

type heldLine struct {
	users int
	letGo func()
}

// holdShared takes over the connection.
func holdShared(conn net.Conn, number uint64) (release func()) {
	held.Lock()
	defer held.Unlock()
	line := held.lines[number]
	if line == nil {
		number = rand.Uint64() | 1
	}
	_, _ = conn.Write(binary.BigEndian.AppendUint64(nil, number)) // if that fails, the peer dials again
	if line == nil {
		line = &heldLine{letGo: hold(conn)}
		held.lines[number] = line
	} else {
		_ = conn.Close()
	}
	line.users++
	return func() {
		held.Lock()
		defer held.Unlock()
		if line.users--; line.users == 0 {
			delete(held.lines, number)
			line.letGo()
		}
	}
}

// lines has the lifelines that this process has dialled, by the process at the other end.
var lines = struct {
	sync.Mutex
	to map[string]*lineSlot
}{to: map[string]*lineSlot{}}

// lineSlot lasts while any group watches the process.
type lineSlot struct {
	users int
	// turn lets one group dial at a time, so that the others find its lifeline.
	turn chan struct{}
	line *line // nil if there is none that works
}

type line struct {
	number uint64
	conn   net.Conn
	users  int
	ended  chan struct{}
	err    error // once it has ended; nil if in good order
}

func useSlot(process string) (slot *lineSlot, release func()) {
	lines.Lock()
	defer lines.Unlock()
	if lines.to[process] == nil {
		lines.to[process] = &lineSlot{turn: make(chan struct{}, 1)}
	}
	slot = lines.to[process]
	slot.users++
	return slot, func() {
		lines.Lock()
		defer lines.Unlock()
		if slot.users--; slot.users == 0 {
			delete(lines.to, process)
		}
	}
}

// attach returns a lifeline that the far end holds for the caller's group, until detach.
func (s *lineSlot) attach(ctx context.Context, dial func(number uint64) (net.Conn, error)) (*line, error) {
	select {
	case s.turn <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	lines.Lock()
	known, number := s.line, uint64(0)
	if known != nil {
		known.users++
		number = known.number
		<-s.turn
	} else {
		defer func() { <-s.turn }()
	}
	lines.Unlock()

	conn, answer, err := greet(ctx, dial, number)
	if err == nil && known != nil && answer == number {
		_ = conn.Close()
		return known, nil
	}
	if known != nil {
		s.detach(known)
	}
	if err != nil {
		return nil, err
	}
	made := &line{number: answer, conn: conn, users: 1, ended: make(chan struct{})}
	lines.Lock()
	defer lines.Unlock()
	s.line = made
	go s.follow(made)
	return made, nil
}

func greet(ctx context.Context, dial func(number uint64) (net.Conn, error), number uint64) (_ net.Conn, answer uint64, err error) {
	conn, err := dial(number)
	if err != nil {
		return nil, 0, err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetKeepAliveConfig(keepAlive) // without it, the link's own retransmissions run out in the end
	}
	if err := binary.Read(conn, binary.BigEndian, &answer); err != nil {
		_ = conn.Close()
		return nil, 0, err
	}
	return conn, answer, nil
}

func (s *lineSlot) follow(l *line) {
	if _, err := l.conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		l.err = err
	}
	lines.Lock()
	defer lines.Unlock()
	if close(l.ended); s.line == l {
		s.line = nil
	}
}

func (s *lineSlot) detach(l *line) {
	lines.Lock()
	l.users--
	last := l.users == 0
	if last && s.line == l {
		s.line = nil
	}
	if lines.Unlock(); last {
		_ = l.conn.Close()
		<-l.ended
	}
}
