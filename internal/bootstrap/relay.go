package bootstrap

import (
	"context"
	"crypto/rand"
	"net"
	"sync/atomic"

	"github.com/shoal/shoal/internal/bootstrap/rendezvous"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// formAt claims a rank and forms the group. In a large one the rank moves to a relay, and offers to be one for ranks
// that come after it.
func (j joiner) formAt(ctx context.Context, e entrance, claim rendezvous.Claim, watched *atomic.Pointer[rendezvous.Client]) (g *Group, err error) {
	var client *rendezvous.Client
	if claim.Size <= rendezvous.Star {
		client = rendezvous.NewClient(e.conn, e.route, claim)
		watched.Store(client)
	} else {
		own := rendezvous.NewServer()
		sockets, address := j.listenAsRelay(e.point.key)
		client = rendezvous.NewMovableClient(e.conn, e.route, claim, address)
		watched.Store(client)
		own.Dial, own.Who, own.OnCutOff, own.OnFull = client.RelayDialer(e.dialRelay), claim.Who, client.Fail, sockets.StopListening
		sockets.Handle = own.Serve
		sockets.Start()
		defer sockets.Close()
		defer own.Retire(ctx, claim.Rank)
		err = client.Move(ctx, e.dialRelay)
	}
	if err == nil {
		g, err = j.form(ctx, client)
	}
	client.Leave(ctx, err)
	return g, err
}

// listenAsRelay listens where the ranks that came to the rendezvous in the same way can reach it. If it cannot, the
// address is empty and other ranks relay. The address holds a secret, which only admitted ranks are told.
func (j joiner) listenAsRelay(key wire.Key) (_ *socket.Server, address string) {
	secret := rand.Text()
	sockets := &socket.Server{Key: key.Derive(secret), Log: j.cfg.Logger()}
	var e wire.Encoder
	e.Text(secret)
	if j.proven.IsValid() {
		sockets.Listeners, _ = socket.ListenTCP(j.cfg, socket.Reach{OtherMachines: true, Proven: j.proven}) // form reports this
		// The others came by the same network, and hold one of the root's few places while they try addresses.
		encodeAddresses(&e, withFirst(listenerAddresses(sockets.Listeners), j.proven))
	} else if listener, err := socket.Local(secret).Listen(); err == nil {
		sockets.Listeners = []net.Listener{listener}
	}
	if len(sockets.Listeners) == 0 {
		return sockets, ""
	}
	return sockets, string(e)
}

// dialRelay reaches a rank's relay, or the process that admitted this rank.
func (e entrance) dialRelay(ctx context.Context, hop rendezvous.Hop) (net.Conn, error) {
	if hop.Rank == rendezvous.NoRank {
		return socket.DialAmong(ctx, e.point.key, e.point.endpoints(), MaxRanks)
	}
	d := wire.NewDecoder([]byte(hop.Address))
	secret := d.Text()
	endpoints := []socket.Endpoint{socket.Local(secret)}
	if d.More() {
		endpoints = socket.TCP(decodeAddresses(d)...)
	}
	return socket.Dial(ctx, e.point.key.Derive(secret), endpoints)
}
