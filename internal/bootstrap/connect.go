package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/trunk"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// lastDelivery is how long a call still waits for what a rank sent just before it departed.
const lastDelivery = 250 * time.Millisecond

// purpose says what a connection between two ranks is for.
type purpose byte

const (
	forProbe purpose = iota + 1
	forLink
	forLifeline
	forRendezvous
	forQuestion
	forData
	forFile
	forService
	forTrunk
)

// request is the first frame on a connection between two ranks.
type request struct {
	why  purpose
	from int
	tag  uint64
}

func (r request) frame() []byte {
	var e wire.Encoder
	e.Int(r.from)
	e.Uint(r.tag)
	return wire.Frame(byte(r.why), e)
}

func readRequest(conn io.Reader, size int) (request, error) {
	kind, body, err := wire.ReadFrame(conn, 32)
	if err != nil {
		return request{}, err
	}
	d := wire.NewDecoder(body)
	return request{purpose(kind), d.Int(size - 1), d.Uint()}, d.Err()
}

// Dial returns a new connection to the peer, whose Accept with the same tag gets the other end, now or later.
// Both ends have proved themselves and nothing is buffered. It is a *net.TCPConn between Hosts and a
// *net.UnixConn inside one. The caller closes it.
func (g *Group) Dial(ctx context.Context, peer int, tag uint64) (net.Conn, error) {
	ctx, end := g.beginWith(ctx, peer)
	defer end()
	return g.reach(ctx, peer, forData, tag)
}

// Accept returns the next connection that the peer has dialled with this tag. The caller closes it.
func (g *Group) Accept(ctx context.Context, peer int, tag uint64) (net.Conn, error) {
	return g.await(ctx, request{forData, peer, tag})
}

func (g *Group) await(ctx context.Context, r request) (net.Conn, error) {
	ctx, end := g.beginWith(ctx, r.from)
	defer end()
	if conn := g.inbox.take(ctx, r); conn != nil {
		return conn, nil
	}
	return nil, g.blame(ctx, r.from)
}

// beginWith starts a call that needs a peer. The context's cause says what ended it.
func (g *Group) beginWith(ctx context.Context, peer int) (_ context.Context, end func()) {
	if err := g.checkRank(peer); err != nil {
		ctx, cancel := context.WithCancelCause(ctx)
		cancel(err)
		return ctx, func() {}
	}
	return g.begin(ctx, peer, g.monitor.Gone(peer))
}

// begin is beginWith for a call that needs the peer only if gone is not nil.
func (g *Group) begin(ctx context.Context, peer int, gone <-chan struct{}) (_ context.Context, end func()) {
	ctx, expire := withTimeout(ctx, g.cfg)
	ctx, unneed := g.home.server.Needing(ctx)
	release := func() {
		unneed()
		expire()
	}
	ctx, cancel := context.WithCancelCause(ctx)
	if g.open.Err() != nil {
		cancel(ErrClosed)
	}
	go func() {
		var overdue <-chan time.Time
		for ctx.Err() == nil {
			select {
			case <-ctx.Done():
			case <-g.open.Done():
				cancel(ErrClosed)
			case <-gone:
				gone, overdue = nil, time.After(lastDelivery)
			case <-overdue:
				cancel(&DepartedError{Rank: peer})
			}
		}
	}()
	return ctx, release
}

// blame explains why a peer did not do its part in a call, which either ended or lost its connection.
func (g *Group) blame(ctx context.Context, peer int) error {
	switch {
	case g.open.Err() != nil:
		return ErrClosed
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return &MissingError{Ranks: []int{peer}}
	case ctx.Err() != nil:
		return context.Cause(ctx)
	}
	return &DepartedError{Rank: peer}
}

// reach is connect for a call that beginWith has started.
func (g *Group) reach(ctx context.Context, peer int, why purpose, tag uint64) (net.Conn, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	conn, err := g.connect(ctx, peer, why, tag)
	var unreachable *socket.UnreachableError
	switch {
	case err == nil:
		return conn, nil
	case ctx.Err() != nil:
		return nil, g.blame(ctx, peer)
	case socket.Refused(err):
		g.monitor.Ping(peer)
		return nil, g.blame(ctx, peer)
	case errors.As(err, &unreachable):
		return nil, g.unreachable(peer, err)
	}
	return nil, err
}

func (g *Group) unreachable(peer int, err error) error {
	return fmt.Errorf("cannot reach %s: %w: set %s to an interface that all hosts share, and let TCP through it",
		g.describe(peer), err, g.cfg.Spelling("SHOAL_SOCKET_IFNAME"))
}

func (g *Group) connect(ctx context.Context, peer int, why purpose, tag uint64) (net.Conn, error) {
	guess := g.guessAddress(peer, why)
	var retry time.Duration
	if why == forData || why == forFile || why == forService {
		retry = socket.DataConnectTime
	}
	conn, err := socket.DialFor(ctx, g.keyOf(peer), g.nearestFirst(peer, why, g.endpointsOf(peer, why, guess)), retry)
	if err != nil {
		return nil, err
	}
	// A guess may have jumped ahead of an address that is better for data.
	if address := socket.AddrPort(conn.RemoteAddr()).Addr(); address.IsValid() && address != guess {
		g.mu.Lock()
		if g.reached[g.members[peer].machine] = address; !g.sharesMachine(peer) {
			g.lastReached = address
		}
		g.mu.Unlock()
	}
	// If this fails the peer has just gone, which the next read or write shows as it would a moment later.
	_, _ = conn.Write(request{why, g.rank, tag}.frame())
	return conn, nil
}

// keyOf differs between ranks, so that an address that leads to the wrong rank fails the handshake.
func (g *Group) keyOf(rank int) wire.Key {
	return g.key.Derive(strconv.Itoa(rank)).Named(g.members[rank].keyName())
}

// guessAddress returns the address to try first for a question, if any: the one most like the last that worked. A rank
// that takes half a second to answer counts as stopped, and a few addresses that lead nowhere would use that up.
func (g *Group) guessAddress(peer int, why purpose) (guess netip.Addr) {
	if why != forQuestion || g.sharesMachine(peer) {
		return guess
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for bits := g.lastReached.BitLen(); bits > 0; bits-- {
		subnet := netip.PrefixFrom(g.lastReached, bits)
		for _, address := range g.addresses[peer] {
			if subnet.Contains(address.Addr()) {
				return address.Addr()
			}
		}
	}
	return guess
}

// withFirst returns the addresses with one of them, if it is there, moved to the front.
func withFirst(addresses []netip.AddrPort, first netip.Addr) []netip.AddrPort {
	i := slices.IndexFunc(addresses, func(a netip.AddrPort) bool { return a.Addr() == first })
	if i <= 0 {
		return addresses
	}
	return slices.Concat(addresses[i:i+1], addresses[:i], addresses[i+1:])
}

func (g *Group) endpointsOf(peer int, why purpose, guess netip.Addr) []socket.Endpoint {
	if g.peers[peer].Host == g.peers[g.rank].Host || why == forService {
		return []socket.Endpoint{socket.Local(g.members[peer].station)}
	}
	g.mu.Lock()
	known := g.reached[g.members[peer].machine]
	g.mu.Unlock()
	addresses := g.addresses[peer]
	if i := slices.IndexFunc(addresses, func(a netip.AddrPort) bool { return a.Addr() == known }); i >= 0 {
		return socket.TCP(addresses[i])
	}
	return socket.TCP(withFirst(addresses, guess)...)
}

// Prefer has Dial try one address of each rank before the others. A zero address prefers none.
func (g *Group) Prefer(addresses []netip.Addr) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.nearest = addresses
}

func (g *Group) nearestFirst(peer int, why purpose, endpoints []socket.Endpoint) []socket.Endpoint {
	g.mu.Lock()
	defer g.mu.Unlock()
	if why != forData || g.nearest == nil || g.peers[peer].Host == g.peers[g.rank].Host {
		return endpoints
	}
	i := slices.IndexFunc(g.addresses[peer], func(a netip.AddrPort) bool { return a.Addr() == g.nearest[peer] })
	if i < 0 {
		return endpoints
	}
	nearest := socket.TCP(g.addresses[peer][i])
	return append(nearest, slices.DeleteFunc(endpoints, func(e socket.Endpoint) bool { return e == nearest[0] })...)
}

// handle passes an incoming connection to its new owner.
func (g *Group) handle(ctx context.Context, conn net.Conn) {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	r, err := readRequest(conn, g.Size())
	if !stop() || err != nil {
		_ = conn.Close()
		return
	}
	if stream, ok := conn.(*trunk.Stream); ok && r.why == forLink {
		g.monitor.ServeLink(stream, r.from)
		return
	}
	switch r.why {
	case forTrunk:
		g.home.acceptTrunk(conn)
	case forLifeline:
		g.monitor.ServeLifeline(conn, r.from, r.tag)
	case forRendezvous:
		g.rendezvousServer(r.tag).Serve(ctx, conn)
	case forQuestion:
		g.reply(ctx, conn)
	case forService:
		g.serveRequest(ctx, r, conn)
	case forData, forFile:
		g.inbox.put(r, conn)
	default:
		_ = conn.Close()
	}
}
