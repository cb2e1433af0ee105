package rendezvous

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

// ErrNoAnswer means that the server's process hung up, or said nothing even when time was up.
var ErrNoAnswer = errors.New("no answer")

// inquiryTime is how long a server may take to say who is missing.
const inquiryTime = time.Second

// Client is one rank's connection to a server. It is for one goroutine, apart from Missing.
type Client struct {
	claim   Claim
	conn    net.Conn
	in      *bufio.Reader
	out     *wire.Outbox
	missing chan []int
}

// NewClient claims a rank over conn, which Leave closes.
func NewClient(conn net.Conn, claim Claim) *Client {
	c := &Client{claim, conn, bufio.NewReader(conn), wire.NewOutbox(conn), make(chan []int, 1)}
	c.out.Send(claim.frame())
	return c
}

// LocalAddr returns this end of the connection.
func (c *Client) LocalAddr() net.Addr { return c.conn.LocalAddr() }

// Exchange runs one round and returns every rank's message. Any error ends the rendezvous for all ranks.
func (c *Client) Exchange(ctx context.Context, mine []byte) ([][]byte, error) {
	if len(mine) > MaxMessage {
		return nil, fmt.Errorf("a message of %d bytes is too long: send at most %d", len(mine), MaxMessage)
	}
	c.out.Send(wire.Frame(partFrame, mine))
	defer context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			c.out.Send(wire.Frame(expiredFrame, nil))
		} else {
			wire.StopReading(c.conn)
		}
		_ = c.conn.SetDeadline(time.Now().Add(lingerTime))
	})()

	parts := make([][]byte, c.claim.Size)
	for rank := range parts {
		kind, body, err := c.read()
		switch {
		case err != nil && errors.Is(ctx.Err(), context.Canceled):
			return nil, context.Cause(ctx)
		case err != nil:
			return nil, ErrNoAnswer
		case kind != partFrame:
			return nil, decodeFault(body, c.claim.Size)
		}
		parts[rank] = body
	}
	return parts, nil
}

// read passes the server's answers to Missing, and returns any other frame.
func (c *Client) read() (kind byte, body []byte, err error) {
	for {
		if kind, body, err = wire.ReadFrame(c.in, MaxMessage); err != nil || kind != inquiryFrame {
			return kind, body, err
		}
		if missing, ok := errors.AsType[*MissingError](decodeFault(body, c.claim.Size)); ok && len(c.missing) == 0 {
			c.missing <- missing.Ranks
		}
	}
}

// Missing returns the ranks that a running Exchange waits for, or nil if the server does not answer promptly.
func (c *Client) Missing(ctx context.Context) []int {
	for len(c.missing) > 0 { // an answer that came too late
		<-c.missing
	}
	c.out.Send(wire.Frame(inquiryFrame, nil))
	select {
	case ranks := <-c.missing:
		return ranks
	case <-time.After(inquiryTime):
	case <-ctx.Done():
	}
	return nil
}

// Leave closes the connection, and waits briefly for the server to take in the reason, if there is one. Ranks that
// still wait then get it as their error. A call that was cancelled leaves at once.
func (c *Client) Leave(ctx context.Context, reason error) {
	if reason != nil && !errors.Is(ctx.Err(), context.Canceled) && !errors.Is(reason, ErrNoAnswer) {
		c.out.Send(wire.Frame(faultFrame, []byte(reason.Error())))
		_ = c.conn.SetDeadline(time.Now().Add(lingerTime))
		c.out.Finish()
		_, _ = io.Copy(io.Discard, c.in)
	}
	c.out.Close()
}
