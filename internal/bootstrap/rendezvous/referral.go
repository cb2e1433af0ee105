package rendezvous

import (
	"net"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// referrals builds a tree of the ranks that come to a server, level by level in the order in which they come. So a
// rank's relay is always there before it, however late the other ranks are.
type referrals struct {
	placed int
	relays []placedRelay
}

type placedRelay struct {
	hop    Hop
	parent int // an index of relays, or -1 for the server
}

// place returns the relays above a newcomer, nearest first.
func (r *referrals) place(newcomer Hop) (above []Hop) {
	parent := min(r.placed/FanOut, len(r.relays)) - 1
	if r.placed++; newcomer.Address != "" {
		r.relays = append(r.relays, placedRelay{newcomer, parent})
	}
	for ; parent >= 0; parent = r.relays[parent].parent {
		above = append(above, r.relays[parent].hop)
	}
	return above
}

// refer tells a rank where to move. Ranks on the server's machine have a tree of their own, and so need no TCP.
// It needs the lock.
func (s *Server) refer(c *child, conn net.Conn) {
	tree := &s.remote
	if _, local := conn.(*net.UnixConn); local {
		tree = &s.local
	}
	above := tree.place(c.from)
	if len(above) > 0 {
		s.moving[c.from.Rank] = c
	}
	var e wire.Encoder
	encodeHops(&e, above)
	c.out.Send(wire.Frame(referralFrame, e))
}

// noteMove lets go of a rank that this server has referred, now that a relay would report its end. It needs the lock.
func (s *Server) noteMove(rank int) {
	c := s.moving[rank]
	switch {
	case c != nil && s.fault == nil:
		delete(s.moving, rank)
		c.moved = true
		c.out.Send(wire.Frame(movedFrame, nil))
		c.out.Finish()
	case c == nil && s.up != nil:
		s.up.send(rankFrame(movedFrame, rank, nil))
	}
}
