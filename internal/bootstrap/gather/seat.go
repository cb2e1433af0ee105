package gather

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// ErrNoAnswer means that the table's process hung up, or said nothing even when time was up.
var ErrNoAnswer = errors.New("no answer")

// inquiryTime is how long a table may take to say who is missing.
const inquiryTime = time.Second

// Seat is one rank's connection to a table. It is for one goroutine, apart from Missing.
type Seat struct {
	claim   Claim
	conn    net.Conn
	in      *bufio.Reader
	out     *wire.Outbox
	missing chan []int
}

// Sit claims a seat over conn, which Leave closes.
func Sit(conn net.Conn, claim Claim) *Seat {
	s := &Seat{claim, conn, bufio.NewReader(conn), wire.NewOutbox(conn), make(chan []int, 1)}
	s.out.Send(claim.frame())
	return s
}

// LocalAddr returns this end of the connection.
func (s *Seat) LocalAddr() net.Addr { return s.conn.LocalAddr() }

// Exchange runs one round and returns every rank's message. Any error ends the table for all ranks.
func (s *Seat) Exchange(ctx context.Context, mine []byte) ([][]byte, error) {
	if len(mine) > MaxMessage {
		return nil, fmt.Errorf("a message of %d bytes is too long: send at most %d", len(mine), MaxMessage)
	}
	s.out.Send(wire.Frame(partFrame, mine))
	defer context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			s.out.Send(wire.Frame(expiredFrame, nil))
		} else {
			wire.StopReading(s.conn)
		}
		_ = s.conn.SetDeadline(time.Now().Add(lastWords))
	})()

	parts := make([][]byte, s.claim.Size)
	for rank := range parts {
		kind, body, err := s.read()
		switch {
		case err != nil && errors.Is(ctx.Err(), context.Canceled):
			return nil, context.Cause(ctx)
		case err != nil:
			return nil, ErrNoAnswer
		case kind != partFrame:
			return nil, decodeFault(body, s.claim.Size)
		}
		parts[rank] = body
	}
	return parts, nil
}

// read passes the table's answers to Missing, and returns any other frame.
func (s *Seat) read() (kind byte, body []byte, err error) {
	for {
		if kind, body, err = wire.ReadFrame(s.in, MaxMessage); err != nil || kind != inquiryFrame {
			return kind, body, err
		}
		if missing, ok := errors.AsType[*MissingError](decodeFault(body, s.claim.Size)); ok && len(s.missing) == 0 {
			s.missing <- missing.Ranks
		}
	}
}

// Missing returns the ranks that a running Exchange waits for, or nil if the table does not answer promptly.
func (s *Seat) Missing(ctx context.Context) []int {
	for len(s.missing) > 0 { // an answer that came too late
		<-s.missing
	}
	s.out.Send(wire.Frame(inquiryFrame, nil))
	select {
	case ranks := <-s.missing:
		return ranks
	case <-time.After(inquiryTime):
	case <-ctx.Done():
	}
	return nil
}

// Leave gives up the seat, and waits briefly for the table to take in the reason, if there is one. Ranks that
// still wait then get it as their error. A call that was cancelled leaves at once.
func (s *Seat) Leave(ctx context.Context, reason error) {
	if reason != nil && !errors.Is(ctx.Err(), context.Canceled) && !errors.Is(reason, ErrNoAnswer) {
		s.out.Send(wire.Frame(faultFrame, []byte(reason.Error())))
		_ = s.conn.SetDeadline(time.Now().Add(lastWords))
		s.out.Finish()
		_, _ = io.Copy(io.Discard, s.in)
	}
	s.out.Close()
}
