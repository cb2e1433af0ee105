package watch

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/trunk"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// hangUpTime is how long a departed rank has to close its end of a link.
const hangUpTime = time.Second

type link struct {
	peer int
	conn *trunk.Stream
	// heard is the trunk's count at the last heartbeat.
	heard uint64
	out   *wire.Outbox
	// current means that the peer's old news has all been read. Only then does the link's end mean anything.
	current bool
	// statuses has this rank's number for each final status that the peer has sent.
	statuses []int
}

// finish tells the peer that nothing more will come.
func (l *link) finish() {
	l.out.Finish()
	_ = l.conn.SetDeadline(time.Now().Add(hangUpTime))
}

// ServeLink takes over a connection to a peer's monitor. It does not block.
func (m *Monitor) ServeLink(conn *trunk.Stream, peer int) {
	m.update(func() {
		if m.state == stopped {
			_ = conn.Close()
			return
		}
		l := &link{peer: peer, conn: conn, out: wire.NewOutbox(conn)}
		for _, frame := range m.history.frames {
			l.out.Send(frame)
		}
		l.out.Send(append(m.goodbyes.replay(), pong...))
		n := m.neighbour(peer)
		if m.state == watching && slices.ContainsFunc(n.links, func(old *link) bool { return old.current }) {
			n.ping() // the peer may have seen an old link end
		}
		n.links = append(n.links, l)
		m.running.Go(func() { m.follow(l, n) })
		if m.hasDeparted(peer) {
			m.dismiss(peer)
		} else if n.ctx.Err() != nil {
			m.ended(peer, n) // the link was on its way when the process ended
		}
	})
}

// follow reads a link to its end.
func (m *Monitor) follow(l *link, n *neighbour) {
	defer l.out.Close()
	defer context.AfterFunc(m.ctx, func() { _ = l.conn.Close() })()
	in := bufio.NewReaderSize(l.conn, 1024)
	var frames wire.FrameReader
	for {
		kind, body, err := frames.Read(in, MaxMessage+1024)
		m.mu.Lock()
		if err == nil {
			n.heard()
			err = m.receive(l, kind, body)
		}
		if err != nil {
			n.links = slices.DeleteFunc(n.links, func(other *link) bool { return other == l })
			if l.current {
				m.judgeEnd(l, n, err)
			}
			m.repair()
			m.mu.Unlock()
			return
		}
		m.mu.Unlock()
	}
}

// judgeEnd concludes what it can from the end of a link. If that is nothing yet, repair dials again.
func (m *Monitor) judgeEnd(l *link, n *neighbour, err error) {
	switch {
	case cutOff(err):
		m.conclude(Departure{Rank: l.peer, Silent: true})
	case !l.conn.MayBeReset() || !n.showsLife():
		m.conclude(Departure{Rank: l.peer})
	default:
		n.broken, n.dropStaleLifeline = wire.NameOf(l.conn), n.dropLifeline
		n.ping() // the peer may have made another link already
	}
}

func cutOff(err error) bool {
	return errors.Is(err, unix.ETIMEDOUT) || errors.Is(err, unix.EHOSTUNREACH) || errors.Is(err, unix.ENETUNREACH)
}

func (m *Monitor) receive(l *link, kind byte, body []byte) error {
	// A rank that was given up may in turn have given up the innocent.
	if m.hasDeparted(l.peer) && m.goodbyes.of[l.peer].when == unheard || m.state == stopped {
		return nil
	}
	switch kind {
	case pingFrame:
		l.out.Send(pong)
	case pongFrame:
		n := m.neighbours[l.peer]
		mended := n != nil && n.broken != ""
		if mended {
			m.Log.Warn(fmt.Sprintf("the connection %s between ranks %d and %d was reset, and has been made again; "+
				"check the network between their hosts", n.broken, m.Rank, l.peer))
			n.broken = ""
			n.dropStaleLifeline() // it carries nothing, so it may have been reset unnoticed
		}
		if mended || !l.current {
			l.current = true
			m.repair()
		}
	case departureFrame:
		d, err := decodeDeparture(body, m.size)
		if err != nil || m.hasDeparted(d.Rank) {
			return err
		}
		if d.Rank == m.Rank && m.state == closing {
			m.informed[l.peer] = !m.hasDeparted(l.peer)
		} else {
			m.record(d, l)
		}
		m.repair()
	case statusFrame:
		l.statuses = append(l.statuses, m.numberOf(body))
	case goodbyeFrame:
		return m.receiveGoodbyes(l, body)
	case announcementFrame:
		a, err := decodeAnnouncement(body, m.size)
		if err != nil || !m.passOn(a, l) {
			return err
		}
		select {
		case m.announcements <- []byte(a.text):
		default:
		}
	case gossipFrame:
		m.gossipFrom, m.gossip = l.peer, append(m.gossip[:0], body...)
	default:
		return wire.ErrMalformed
	}
	return nil
}
