package rendezvous

import (
	"cmp"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// rollCallTime is how long a relay may take to show that it is alive.
const rollCallTime = 300 * time.Millisecond

// Joined reports whether a rank has joined, even if it has left since.
func (s *Server) Joined(rank int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, joined := s.joined[rank]
	return joined
}

// Relays reports whether the server has become a relay.
func (s *Server) Relays() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.up != nil
}

// Outcome returns the number of ranks of a rendezvous that has ended, and the error that its ranks got.
func (s *Server) Outcome() (size int, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.first.Size, s.fault.err()
}

// missing names the ranks that have not come, or else those that the round still lacks. It needs the lock.
func (s *Server) missing() fault {
	missing, allJoined := fault{cause: causeMissing}, len(s.joined) == s.first.Size
	for rank := range s.first.Size {
		_, joined := s.joined[rank]
		if _, contributed := s.parts[rank]; !joined || allJoined && !contributed {
			missing.ranks = append(missing.ranks, rank)
		}
	}
	return missing
}

// inquire tells a child who is missing so far. A relay asks once for all that wait. It needs the lock.
func (s *Server) inquire(c *child) {
	if s.up == nil {
		c.out.Send(wire.Frame(inquiryFrame, s.missing().encode()))
		return
	}
	if c.inquiring = true; !s.up.inquiring {
		s.up.inquiring = true
		s.up.send(wire.Frame(inquiryFrame, nil))
	}
}

// expire ends the rendezvous, now or soon, by naming the ranks that it waits for. The trouble is what a relay knows
// of the reason. It needs the lock.
func (s *Server) expire(trouble string) {
	if s.expired || s.fault != nil {
		return
	}
	s.expired = true
	if s.Trouble != nil {
		if err := s.Trouble(); err != nil {
			trouble = cmp.Or(trouble, "a connection was turned away: "+err.Error())
		}
	}
	if s.up != nil {
		s.up.send(wire.Frame(expiredFrame, []byte(trouble)))
		s.after(lingerTime, func() {
			if !s.up.alive {
				s.end(s.up.hop.lost(true))
			}
		})
		s.after(verdictTime, func() { s.end(s.up.hop.lost(true)) })
		return
	}
	missing := s.missing()
	missing.text = trouble
	// A rank that has joined may only seem late, because its relay is stopped.
	if len(s.joined) == s.first.Size && s.callRoll() {
		s.after(2*rollCallTime, func() { s.end(missing) })
	} else {
		s.end(missing)
	}
}

// callRoll reports any relay below this server that stays silent. It returns false if there are none to ask, and
// needs the lock.
func (s *Server) callRoll() (asked bool) {
	for c := range s.children {
		if c.role != relay {
			continue
		}
		c.called, asked = true, true
		c.out.Send(wire.Frame(rollCallFrame, nil))
		s.after(rollCallTime, func() {
			if c.called {
				s.report(c.from.lost(true))
			}
		})
	}
	return asked
}

// after runs a function with the lock, unless the server has ended by then.
func (s *Server) after(d time.Duration, do func()) {
	time.AfterFunc(d, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.fault == nil {
			do()
		}
	})
}
