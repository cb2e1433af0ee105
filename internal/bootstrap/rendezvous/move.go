package rendezvous

import (
	"context"
	"net"
	"slices"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// NewMovableClient is NewClient for a rank that knows no relay, and so must call Move first. The address is that of
// its own Server, to which later ranks may be referred, or empty.
func NewMovableClient(conn net.Conn, route Route, claim Claim, address string) *Client {
	own := Hop{Rank: claim.Rank, Address: address}
	c := newClient(conn, hello{role: movable, route: route, from: own, claim: claim})
	c.own, c.handover = own, make(chan net.Conn, 1)
	c.link.Load().in = conn // a buffer could keep bytes from the connection's next owner
	return c
}

// Move changes over to the relay that the server names. If none answers, the client stays where it is. The relays get
// the server as a last hop that has no Address.
func (c *Client) Move(ctx context.Context, dial Dialer) error {
	defer close(c.handover)
	old := c.link.Load()
	stop := old.endWith(ctx)
	defer stop()
	body, err := c.expect(ctx, old, referralFrame)
	if err != nil {
		return err
	}
	route, above := old.route, decodeHops(wire.NewDecoder(body))
	topmost := len(above) == 0 && c.own.Address != ""
	if topmost {
		above = []Hop{c.own}
	}
	route.Hops = slices.Concat(above, []Hop{{Rank: NoRank, Name: route.Hops[0].Name}})
	conn, route, _ := route.Dial(ctx, func(ctx context.Context, hop Hop) (net.Conn, error) {
		if hop.Rank == NoRank {
			return nil, nil
		}
		return dial(ctx, hop)
	})
	switch {
	case conn == nil:
		return nil
	case topmost && !stop(): // ctx has ended, and the old connection is about to say how
		return conn.Close()
	}
	next := newLink(conn, hello{role: mover, route: route, from: Hop{Rank: c.claim.Rank}})
	if topmost {
		// A new connection to the server would queue behind thousands of ranks, which in turn wait for this relay.
		c.link.Store(next)
		<-old.out.Flushed()
		c.handover <- old.conn
		return nil
	}
	// Until the server has heard through the relay, only the old connection is sure to show an end on either side.
	if _, err := c.expect(ctx, old, movedFrame); err != nil {
		next.out.Close()
		return err
	}
	c.link.Store(next)
	old.out.Close()
	return nil
}

// RelayDialer returns the Dial for a movable client's own Server. It reuses the client's first connection if that is handed
// over.
func (c *Client) RelayDialer(dial Dialer) Dialer {
	return func(ctx context.Context, hop Hop) (net.Conn, error) {
		if hop.Rank == NoRank {
			select {
			case conn, handed := <-c.handover:
				if handed {
					return conn, nil
				}
			case <-ctx.Done():
			}
		}
		return dial(ctx, hop)
	}
}
