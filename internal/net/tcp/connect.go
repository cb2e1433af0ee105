package tcp

import (
	"context"
	"net"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/net/poll"
)

// The lower rank dials, so that both directions share a stream and data carries the acknowledgements.
// A higher rank that closes before it has been dialled leaves its frames on a parting stream instead.

// partingTime is how long the news of a parting stream may trail the end of the regular one.
const partingTime = 250 * time.Millisecond

func (l *Link) dials() bool { return l.transport.Group.Rank() < l.peer }

func (l *Link) partingTag() uint64 { return l.tag + 1 }

func (l *Link) connect() {
	t := l.transport
	if t.enrol(l); l.dials() {
		if conn, err := t.Group.Dial(t.open, l.peer, l.tag); err == nil {
			l.adopt(conn, false)
		} else {
			l.acceptParting(err)
		}
	} else if conn, err := t.Group.Accept(t.open, l.peer, l.tag); err == nil {
		l.adopt(conn, false)
	} else {
		l.fail(err)
	}
}

// part dials the parting stream, if this is the higher rank. It needs the lock.
func (l *Link) part() {
	if l.dials() || l.parting {
		return
	}
	l.parting = true
	t := l.transport
	t.connecting.Go(func() {
		if conn, err := t.Group.Dial(t.open, l.peer, l.partingTag()); err == nil {
			l.adopt(conn, true)
		} else {
			l.fail(err)
		}
	})
}

// acceptParting looks for a parting stream, and otherwise blames the cause of the regular one's end.
func (l *Link) acceptParting(cause error) {
	t := l.transport
	ctx, cancel := context.WithTimeout(t.open, partingTime)
	defer cancel()
	conn, err := t.Group.Accept(ctx, l.peer, l.partingTag())
	if err != nil {
		l.fail(cause)
		return
	}
	l.mu.Lock()
	l.mute = true
	l.mu.Unlock()
	l.adopt(conn, true)
}

func (l *Link) fail(err error) {
	l.mu.Lock()
	l.mute = true
	l.mu.Unlock()
	l.broken(err)
}

func (l *Link) adopt(conn net.Conn, parting bool) {
	l.name.Store(new(wire.NameOf(conn)))
	var err error
	l.mu.Lock()
	if parting || !l.parting { // or else its end sends the peer to the parting stream
		err = l.install(conn)
	}
	l.mu.Unlock()
	_ = conn.Close() // the duplicate keeps the stream open
	if err != nil {
		l.fail(poll.Explain("keep a connection", err))
	}
	l.transport.Poller.Interrupt()
}

// install takes a duplicate of the socket, since the Go runtime's poller would wake a thread for every packet of the
// original. It needs the lock.
func (l *Link) install(conn net.Conn) error {
	if l.stopped {
		return nil
	}
	socket, err := duplicate(conn)
	if err != nil {
		return err
	}
	l.sockets = append(l.sockets, socket)
	if err := l.transport.Poller.Add(socket, l.serve); err != nil {
		return err
	}
	l.socket, l.phase, l.local, l.interest = socket, open, conn.LocalAddr().Network() == "unix", 0
	l.readable.Store(int32(socket))
	l.write()
	return nil
}
