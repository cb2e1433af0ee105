package rendezvous

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// stragglerTime is how long a server that ended in a conflict stays to tell the ranks that are yet to come.
const stragglerTime = 2 * time.Second

// Server collects a message from every rank and sends all of them to each, round after round. It learns the
// number of ranks from the first that comes, and ends at the first fault or when a rank leaves.
type Server struct {
	// OnFull, if set, runs when the last rank has come and before any is answered.
	OnFull func()
	// Trouble, if set, may know why a rank is missing.
	Trouble func() error

	ended, allConnected chan struct{}
	allCame             func()

	mu       sync.Mutex
	first    Claim
	joined   map[int]Claim
	clients  []*wire.Outbox // all that connected, admitted or not
	expected int            // the largest size that anyone claimed
	parts    map[int][]byte // of the current round
	fault    *fault
}

// NewServer returns a server that no rank has joined.
func NewServer() *Server {
	s := &Server{
		ended: make(chan struct{}), allConnected: make(chan struct{}),
		joined: map[int]Claim{}, parts: map[int][]byte{},
	}
	s.allCame = sync.OnceFunc(func() { close(s.allConnected) })
	return s
}

// Serve serves one rank until it leaves, the server is closed or ctx ends. It closes conn.
func (s *Server) Serve(ctx context.Context, conn net.Conn) {
	in, out := bufio.NewReader(conn), wire.NewOutbox(conn)
	defer out.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	kind, body, err := wire.ReadFrame(in, 4096)
	if err != nil || kind != claimFrame {
		return
	}
	claim, err := decodeClaim(body)
	if err != nil {
		return
	}
	if !s.admit(claim, out) {
		<-out.Finish()
		return
	}
	for {
		kind, body, err := wire.ReadFrame(in, MaxMessage)
		switch {
		case ctx.Err() != nil: // this end hung up, so the rank is not to blame
			return
		case err != nil:
			s.Abandon(claim.Rank)
			return
		case kind == partFrame:
			s.contribute(claim.Rank, body)
		case kind == expiredFrame:
			s.expire()
		case kind == inquiryFrame:
			s.mu.Lock()
			out.Send(wire.Frame(inquiryFrame, s.missing().encode()))
			s.mu.Unlock()
		default:
			s.end(fault{cause: causeOther, text: fmt.Sprintf("%s failed: %s", claim.Who, body)})
		}
	}
}

// admit reports false if the rank was sent a fault instead.
func (s *Server) admit(claim Claim, out *wire.Outbox) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.clients) == 0 {
		s.first = claim
	}
	if conflict := s.conflict(claim); conflict != nil && s.fault == nil {
		if len(s.joined) == s.first.Size { // too late to be the others' problem
			out.Send(conflict.frame())
			return false
		}
		s.endLocked(*conflict)
	}
	s.clients = append(s.clients, out)
	s.expected = max(s.expected, claim.Size)
	if len(s.clients) >= s.expected {
		s.allCame()
	}
	if s.fault != nil {
		out.Send(s.fault.frame())
		return false
	}
	s.joined[claim.Rank] = claim
	if len(s.joined) == s.first.Size && s.OnFull != nil {
		s.OnFull()
	}
	return true
}

func (s *Server) conflict(claim Claim) *fault {
	if claim.Size != s.first.Size {
		return &fault{cause: causeConflict, text: fmt.Sprintf(
			"%s counts %d ranks but %s counts %d: give every rank the same size",
			s.first.Who, s.first.Size, claim.Who, claim.Size)}
	}
	if holder, taken := s.joined[claim.Rank]; taken {
		return &fault{cause: causeConflict, text: fmt.Sprintf(
			"both %s and %s joined: give every process its own rank, and every job its own port",
			holder.Who, claim.Who)}
	}
	return nil
}

func (s *Server) contribute(rank int, part []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fault != nil {
		return
	}
	s.parts[rank] = part
	if len(s.parts) < s.first.Size {
		return
	}
	var answer []byte
	for rank := range s.first.Size {
		answer = append(answer, wire.Frame(partFrame, s.parts[rank])...)
	}
	clear(s.parts)
	for _, client := range s.clients {
		client.Send(answer)
	}
}

// expire ends the rendezvous by naming the ranks that the round still lacks.
func (s *Server) expire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	missing := s.missing()
	if s.Trouble != nil {
		if err := s.Trouble(); err != nil {
			missing.text = "a connection was turned away: " + err.Error()
		}
	}
	s.endLocked(missing)
}

// Abandon ends the rendezvous because a rank is gone. Rounds that have completed still reach every rank.
func (s *Server) Abandon(rank int) { s.end(departed(rank)) }

func (s *Server) end(f fault) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endLocked(f)
}

// endLocked queues the fault behind the last answer, so a rank that has all it needs never reads it.
func (s *Server) endLocked(f fault) {
	if s.fault != nil {
		return
	}
	s.fault = &f
	frame := f.frame()
	for _, client := range s.clients {
		client.Send(frame)
	}
	close(s.ended)
}

// Ended is closed when no further round can complete.
func (s *Server) Ended() <-chan struct{} { return s.ended }

// Close ends the rendezvous and waits until its answers are written, or until shortly after ctx ends. It reports
// whether every rank came. Those that come later are still told why it ended.
func (s *Server) Close(ctx context.Context) (allCame bool) {
	s.expire()
	if s.fault.cause == causeConflict {
		select {
		case <-s.allConnected:
		case <-time.After(stragglerTime):
		case <-ctx.Done():
		}
	}
	s.mu.Lock()
	clients := s.clients
	allCame = len(clients) >= s.expected && len(clients) > 0
	s.mu.Unlock()

	written := make(chan struct{})
	go func() {
		defer close(written)
		for _, client := range clients {
			<-client.Finish()
		}
	}()
	select {
	case <-written:
	case <-ctx.Done():
		select {
		case <-written:
		case <-time.After(lingerTime):
		}
	}
	for _, client := range clients {
		client.Close()
	}
	<-written
	return allCame
}
