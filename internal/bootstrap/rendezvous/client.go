package rendezvous

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// inquiryTime is how long a server may take to say who is missing.
const inquiryTime = time.Second

// Client is one rank's connection to a server. It is for one goroutine, apart from Missing and Fail.
type Client struct {
	claim   Claim
	link    atomic.Pointer[link]
	broken  bool // the server has hung up, or is silent
	missing chan []int
	// A movable client has a relay of its own, to which it may hand over its first connection.
	own      Hop
	handover chan net.Conn
}

type link struct {
	route Route // from the server at the other end
	conn  net.Conn
	in    io.Reader
	out   *wire.Outbox
}

func newLink(conn net.Conn, h hello) *link {
	l := &link{h.route, conn, bufio.NewReader(conn), wire.NewOutbox(conn)}
	l.out.Send(h.frame())
	return l
}

// NewClient claims a rank over conn, which leads to the route's first hop, and which Leave closes.
func NewClient(conn net.Conn, route Route, claim Claim) *Client {
	return newClient(conn, hello{role: claimant, route: route, from: Hop{Rank: claim.Rank}, claim: claim})
}

func newClient(conn net.Conn, h hello) *Client {
	c := &Client{claim: h.claim, missing: make(chan []int, 1)}
	c.link.Store(newLink(conn, h))
	return c
}

// Exchange runs one round and returns every rank's message. Equal messages share memory. Any error ends the
// rendezvous for all ranks.
func (c *Client) Exchange(ctx context.Context, mine []byte) ([][]byte, error) {
	if len(mine) > MaxMessage {
		return nil, fmt.Errorf("a message of %d bytes is too long: send at most %d", len(mine), MaxMessage)
	}
	l := c.link.Load()
	l.out.Send(rankFrame(partFrame, c.claim.Rank, mine))
	defer l.endWith(ctx)()
	parts := make([][]byte, 0, c.claim.Size)
	for len(parts) < c.claim.Size {
		body, err := c.expect(ctx, l, answerFrame)
		if err == nil {
			parts, err = appendAnswer(parts, body, c.claim.Size)
		}
		if err != nil {
			return nil, err
		}
	}
	return parts, nil
}

// endWith makes reads end soon after ctx does, until stop is called.
func (l *link) endWith(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() {
		_ = l.conn.SetDeadline(time.Now().Add(lingerTime))
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			l.out.Send(wire.Frame(expiredFrame, nil))
		} else {
			wire.StopReading(l.conn)
		}
	})
}

// expect returns the body of the next frame of a kind, and passes the server's answers to Missing meanwhile.
func (c *Client) expect(ctx context.Context, l *link, want byte) ([]byte, error) {
	for {
		kind, body, err := wire.ReadFrame(l.in, longestFrame)
		switch {
		case err != nil && errors.Is(ctx.Err(), context.Canceled):
			return nil, context.Cause(ctx)
		case err != nil:
			c.broken = true
			return nil, l.route.Hops[0].lost(ctx.Err() != nil).err()
		case kind == want:
			return body, nil
		case kind == aliveFrame:
			_ = l.conn.SetDeadline(time.Now().Add(verdictTime + lingerTime))
		case kind != inquiryFrame:
			return nil, decodeFault(body, c.claim.Size).err()
		case len(c.missing) == 0:
			c.missing <- decodeFault(body, c.claim.Size).ranks
		}
	}
}

// Missing returns the ranks that a running Exchange waits for, or nil if the root does not answer promptly.
func (c *Client) Missing(ctx context.Context) []int {
	for len(c.missing) > 0 { // an answer that came too late
		<-c.missing
	}
	c.link.Load().out.Send(wire.Frame(inquiryFrame, nil))
	select {
	case ranks := <-c.missing:
		return ranks
	case <-time.After(inquiryTime):
	case <-ctx.Done():
	}
	return nil
}

// Relayed reports whether there is a relay between the client and the root.
func (c *Client) Relayed() bool { return len(c.link.Load().route.Hops) > 1 }

// Fail ends the rendezvous, unless it has ended. The ranks that wait get the reason as their error.
func (c *Client) Fail(reason error) {
	c.link.Load().out.Send(fault{cause: causeOther, text: fmt.Sprintf("%s failed: %v", c.claim.Who, reason)}.frame())
}

// Leave closes the connection. If there is a reason, it calls Fail and waits briefly for the server to take that in.
// A call that was cancelled leaves at once.
func (c *Client) Leave(ctx context.Context, reason error) {
	l := c.link.Load()
	if reason != nil && !errors.Is(ctx.Err(), context.Canceled) && !c.broken {
		c.Fail(reason)
		_ = l.conn.SetDeadline(time.Now().Add(lingerTime))
		l.out.Finish()
		_, _ = io.Copy(io.Discard, l.in)
	}
	l.out.Close()
	select {
	case conn, unclaimed := <-c.handover:
		if unclaimed {
			_ = conn.Close()
		}
	default:
	}
}
