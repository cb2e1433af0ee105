package rendezvous

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// stragglerTime is how long a root that ended in a conflict stays to tell the ranks that are yet to come.
const stragglerTime = 2 * time.Second

// Server is the root or a relay, as the first connection tells it. The root collects a message from every rank and
// sends all of them to each, round after round. It learns the number of ranks from the first that comes, and ends
// at the first fault or when a rank leaves.
type Server struct {
	// OnFull, if set, runs when the last rank has come and before any is answered.
	OnFull func()
	// Trouble, if set, may know why a rank is missing.
	Trouble func() error
	// Dial is how a relay reaches the server above it, and Who describes its process in errors.
	Dial Dialer
	Who  string
	// OnCutOff, if set, runs when a relay can reach no server above it.
	OnCutOff func(error)
	// OnRelayed, if set, runs when a relay has ended and has let go of the server above it.
	OnRelayed func()

	ended, allConnected chan struct{}
	allCame             func()

	mu       sync.Mutex
	route    Route   // has no hops before the first connection
	up       *uplink // nil at the root
	children map[*child]bool
	first    Claim
	joined   map[int]Claim
	claims   int            // admitted or not
	expected int            // the largest size that anyone claimed
	parts    map[int][]byte // of the current round
	started  bool           // a round has been answered
	expired  bool
	fault    *fault

	local, remote referrals
	moving        map[int]*child
}

// child is a connection from a rank or a relay.
type child struct {
	hello
	out *wire.Outbox
	// moved says that it has gone to a relay, and is sent nothing more.
	moved bool
	// inquiring says that it waits for the answer to an inquiry, and called that it owes one to a roll call.
	inquiring, called bool
}

// NewServer returns a server that no rank has joined.
func NewServer() *Server {
	s := &Server{
		ended: make(chan struct{}), allConnected: make(chan struct{}),
		children: map[*child]bool{}, joined: map[int]Claim{}, parts: map[int][]byte{}, moving: map[int]*child{},
	}
	s.allCame = sync.OnceFunc(func() { close(s.allConnected) })
	return s
}

// Serve serves one rank or relay until it leaves, the server is closed or ctx ends. It closes conn. The call that
// makes the server a relay also lasts until the relay has ended.
func (s *Server) Serve(ctx context.Context, conn net.Conn) {
	var relaying sync.WaitGroup
	defer relaying.Wait()
	in, out := bufio.NewReader(conn), wire.NewOutbox(conn)
	defer out.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	kind, body, err := wire.ReadFrame(in, 16<<10)
	if err != nil || kind != helloFrame {
		return
	}
	h, err := decodeHello(body)
	if err != nil {
		return
	}
	if s.takePlace(h.route) {
		relaying.Go(func() { s.relay(ctx) })
	}
	c := &child{hello: h, out: out}
	if !s.admit(c, conn) {
		<-out.Finish()
		return
	}
	for {
		kind, body, err := wire.ReadFrame(in, longestFrame)
		if ctx.Err() != nil { // this end hung up, so the child is not to blame
			return
		}
		s.mu.Lock()
		if err == nil {
			err = s.receive(c, kind, body)
		}
		if err != nil && c.moved {
			delete(s.children, c)
		} else if err != nil {
			s.report(c.gone())
		}
		s.mu.Unlock()
		if err != nil {
			return
		}
	}
}

func (c *child) gone() fault {
	if c.from.Rank == NoRank {
		return fault{cause: causeOther, text: c.from.Name + " has exited or given up: it must stay until all ranks have joined"}
	}
	return departed(c.from.Rank)
}

// takePlace learns the server's place in the tree from the first route that reaches it. It reports true, once, if the server
// is to be a relay.
func (s *Server) takePlace(route Route) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.route.Hops != nil {
		return false
	}
	if s.route = route; len(route.Hops) > 1 && s.Dial != nil && s.fault == nil {
		s.up = &uplink{hop: route.Hops[1]}
	}
	return s.up != nil
}

// admit reports false if a rank was sent a fault instead. A relay is heard out even then, for the claims that it brings.
func (s *Server) admit(c *child, conn net.Conn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.claims() && (s.started || s.up == nil && len(s.joined) == s.first.Size) && s.claims > 0 && s.fault == nil {
		if conflict := s.conflict(c.claim); conflict != nil { // too late to be the others' problem
			c.out.Send(conflict.frame())
			return false
		}
	}
	if c.route.Tree != s.route.Tree {
		conflict := fault{cause: causeConflict, text: "they pass different lists of IDs: give every rank the same IDs in the same order"}
		s.report(conflict)
		s.end(conflict) // there may be no root above
	}
	if s.children[c] = true; s.fault != nil {
		c.out.Send(s.fault.frame())
	}
	if c.claims() {
		s.register(c.claim)
	}
	switch {
	case s.fault != nil:
		return c.role == relay
	case c.role == movable:
		s.refer(c, conn)
	case c.role == mover:
		s.noteMove(c.from.Rank)
	}
	return true
}

// receive needs the lock.
func (s *Server) receive(c *child, kind byte, body []byte) error {
	switch kind {
	case helloFrame: // the rank has handed its connection to its relay
		c.role = relay
	case claimFrame:
		d := wire.NewDecoder(body)
		if claim := decodeClaim(d); d.Err() == nil {
			s.register(claim)
		}
		return d.Err()
	case partFrame, movedFrame:
		rank, message, err := decodeRankFrame(body)
		switch {
		case err != nil:
			return err
		case kind == movedFrame:
			s.noteMove(rank)
		case s.up != nil:
			s.up.send(wire.Frame(kind, body))
		default:
			s.contribute(rank, message)
		}
	case expiredFrame:
		c.out.Send(wire.Frame(aliveFrame, nil))
		s.expire(string(body))
	case inquiryFrame:
		s.inquire(c)
	case aliveFrame:
		c.called = false
	case faultFrame:
		s.report(decodeFault(body, wire.MaxRanks))
	default:
		return wire.ErrMalformed
	}
	return nil
}

// register notes a claim, and passes it up. It needs the lock.
func (s *Server) register(claim Claim) {
	if s.claims++; s.claims == 1 {
		s.first = claim
	}
	if s.expected = max(s.expected, claim.Size); s.claims >= s.expected {
		s.allCame()
	}
	if conflict := s.conflict(claim); conflict != nil {
		s.report(*conflict)
	} else if s.fault == nil {
		s.joined[claim.Rank] = claim
	}
	if s.up != nil {
		s.up.send(claim.frame())
	}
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

// contribute is for the root, and needs the lock.
func (s *Server) contribute(rank int, part []byte) {
	if _, joined := s.joined[rank]; !joined || s.fault != nil || s.expired {
		return
	}
	if s.parts[rank] = part; len(s.parts) < s.first.Size {
		return
	}
	for _, frame := range answerFrames(s.parts) {
		s.answer(frame)
	}
	clear(s.parts)
}

// answer needs the lock.
func (s *Server) answer(frame []byte) {
	if !s.started && s.OnFull != nil {
		s.OnFull()
	}
	s.started = true
	for c := range s.children {
		c.out.Send(frame)
	}
}

// Abandon ends the rendezvous because a rank is gone. Rounds that have completed still reach every rank.
func (s *Server) Abandon(rank int) { s.locked(func() { s.report(departed(rank)) }) }

func (s *Server) locked(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do()
}

// report leaves it to the root to end the rendezvous, so that all ranks get the same fault. It needs the lock.
func (s *Server) report(f fault) {
	if s.up == nil {
		s.end(f)
	} else if !s.up.reported {
		s.up.reported = true
		s.up.send(f.frame())
	}
}

// end queues the fault behind the last answer, so a rank that has all it needs never reads it. It needs the lock.
func (s *Server) end(f fault) {
	if s.fault != nil {
		return
	}
	s.fault = &f
	frame := f.frame()
	for c := range s.children {
		c.out.Send(frame)
	}
	close(s.ended)
}

// Ended is closed when no further round can complete.
func (s *Server) Ended() <-chan struct{} { return s.ended }

// Retire is Close for the server of a rank whose client has left. A relay first passes on what the root has said,
// unless the rank's call was cancelled.
func (s *Server) Retire(ctx context.Context, rank int) (allCame bool) {
	s.locked(func() {
		if s.up == nil || errors.Is(ctx.Err(), context.Canceled) {
			s.end(departed(rank))
		}
	})
	select {
	case <-s.ended:
	case <-ctx.Done():
	}
	return s.Close(ctx)
}

// Close ends the rendezvous and waits until its answers are written, or until shortly after ctx ends. It reports
// whether every rank came. Those that come later are still told why it ended.
func (s *Server) Close(ctx context.Context) (allCame bool) {
	s.locked(func() { s.expire("") })
	<-s.ended
	if s.fault.cause == causeConflict && s.up == nil {
		select {
		case <-s.allConnected:
		case <-time.After(stragglerTime):
		case <-ctx.Done():
		}
	}
	s.mu.Lock()
	children := slices.Collect(maps.Keys(s.children))
	allCame = s.claims >= s.expected && s.claims > 0
	s.mu.Unlock()

	written := make(chan struct{})
	go func() {
		defer close(written)
		for _, c := range children {
			<-c.out.Finish()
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
	for _, c := range children {
		c.out.Close()
	}
	<-written
	return allCame
}
