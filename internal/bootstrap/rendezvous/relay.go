package rendezvous

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// uplink is a relay's connection to the server above it. The server's lock guards it.
type uplink struct {
	hop    Hop          // that it dials, or has reached
	out    *wire.Outbox // nil while it dials
	queued [][]byte
	// One fault and one inquiry at a time stand for all of the relay's children.
	reported, inquiring bool
	alive               bool // the server has replied to the news that time is up
}

func (u *uplink) send(frame []byte) {
	if u.out == nil {
		u.queued = append(u.queued, frame)
	} else {
		u.out.Send(frame)
	}
}

// relay connects to the server above, and passes on what it says until the rendezvous or ctx ends.
func (s *Server) relay(ctx context.Context) {
	if s.OnRelayed != nil {
		defer s.OnRelayed()
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-s.ended:
			cancel()
		case <-ctx.Done():
		}
	}()
	self, route := s.route.Hops[0], s.route
	route.Hops = route.Hops[1:]
	conn, route, err := route.Dial(ctx, func(ctx context.Context, hop Hop) (net.Conn, error) {
		s.locked(func() { s.up.hop = hop })
		return s.Dial(ctx, hop)
	})
	if err != nil {
		s.cutOff(ctx, self, route.Hops[0], err)
		return
	}
	if self.Address = ""; self.Rank == NoRank {
		self.Name += " (" + s.Who + ")"
	}
	out := wire.NewOutbox(conn)
	defer out.Close()
	out.Send(hello{role: relay, route: route, from: self}.frame())
	s.locked(func() {
		for _, frame := range s.up.queued {
			out.Send(frame)
		}
		s.up.out, s.up.queued = out, nil
	})
	defer context.AfterFunc(ctx, func() {
		_ = conn.SetDeadline(time.Now().Add(lingerTime))
		wire.StopReading(conn)
	})()

	for in, open := bufio.NewReader(conn), true; open; {
		kind, body, err := wire.ReadFrame(in, longestFrame)
		s.locked(func() {
			switch {
			case err == nil:
				s.passDown(kind, body)
			case ctx.Err() != nil:
				s.end(self.lost(false))
			default:
				s.end(s.up.hop.lost(false))
			}
			open = s.fault == nil
		})
	}
	<-out.Finish()
}

func (s *Server) cutOff(ctx context.Context, self, root Hop, err error) {
	f := fault{cause: causeOther, text: fmt.Sprintf("%s failed: %v", s.Who, err)}
	if _, gone := errors.AsType[*DepartedError](err); ctx.Err() != nil {
		f = self.lost(false)
	} else if gone || root.Rank == NoRank {
		f = root.lost(false)
	}
	if ctx.Err() == nil && s.OnCutOff != nil {
		s.OnCutOff(err)
	}
	s.locked(func() { s.end(f) })
}

// passDown needs the lock.
func (s *Server) passDown(kind byte, body []byte) {
	if s.fault != nil {
		return
	}
	switch kind {
	case answerFrame:
		s.answer(wire.Frame(kind, body))
	case inquiryFrame:
		s.up.inquiring = false
		frame := wire.Frame(kind, body)
		for c := range s.children {
			if c.inquiring {
				c.inquiring = false
				c.out.Send(frame)
			}
		}
	case aliveFrame:
		s.up.alive = true
	case rollCallFrame:
		s.up.send(wire.Frame(aliveFrame, nil))
		s.callRoll()
	default:
		s.end(decodeFault(body, wire.MaxRanks))
	}
}
