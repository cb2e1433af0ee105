package bootstrap

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/trunk"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// station is the sockets that all groups of a process share, so that a group has none of its own: the listeners, and a
// trunk to and from each neighbouring process. It lasts as long as any group does. A connection or a stream still
// proves the key of the group that it is for, and one for a group that has closed is turned away as a stranger's is.
type station struct {
	name   string // of its Unix socket
	server *socket.Server
	trunks sync.WaitGroup

	// stations guards what follows.
	tenants map[wire.Digest]*tenant
	ports   map[string]*ports
	// dialled holds the latest trunk along each route. The field all holds every trunk that is running.
	dialled map[route]*trunk.Trunk
	all     map[*trunk.Trunk]bool
}

// stationNameLength is short, because every rank sends the name to every other.
const stationNameLength = 12

// route leads to another station. A job must not depend on a connection that only another's secret has proved.
type route struct {
	station string
	realm   int
	overTCP bool
}

// ports are TCP listeners at one choice of addresses.
type ports struct {
	listeners []net.Listener
	users     int
}

var stations struct {
	sync.Mutex
	current *station
}

// tenant is one group's use of the station.
type tenant struct {
	*station
	keyName wire.Digest
	ports   string // its key in the station's, if it listens for TCP
	// ready is closed once key and handle are set. A peer may learn of this rank, and dial, a moment before.
	ready    chan struct{}
	key      wire.Key
	handle   socket.Handler
	ctx      context.Context
	cancel   context.CancelFunc
	handling sync.WaitGroup
}

// keyName is what the handshake calls a member's key. Only the members of its group know it.
func (m member) keyName() wire.Digest { return wire.DigestOf("member", m.nonce) }

func moveIn(cfg *config.Config, self member) (*tenant, error) {
	stations.Lock()
	defer stations.Unlock()
	if stations.current == nil {
		s := &station{
			name: rand.Text()[:stationNameLength], tenants: map[wire.Digest]*tenant{}, ports: map[string]*ports{},
			dialled: map[route]*trunk.Trunk{}, all: map[*trunk.Trunk]bool{},
		}
		local, err := socket.Local(s.name).Listen()
		if err != nil {
			return nil, err
		}
		s.server = &socket.Server{Listeners: []net.Listener{local}, Log: cfg.Logger(), Route: s.find}
		s.server.Start()
		stations.current = s
	}
	t := &tenant{station: stations.current, keyName: self.keyName(), ready: make(chan struct{})}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	t.tenants[t.keyName] = t
	return t, nil
}

// moveOut waits for the group's handlers, and closes what no other group uses.
func (t *tenant) moveOut() {
	stations.Lock()
	delete(t.tenants, t.keyName)
	t.cancel()
	if p := t.station.ports[t.ports]; p != nil {
		if p.users--; p.users == 0 {
			socket.CloseAll(p.listeners)
			delete(t.station.ports, t.ports)
		}
	}
	last := len(t.tenants) == 0
	if last {
		stations.current = nil
		for running := range t.all {
			running.Close()
		}
	}
	stations.Unlock()
	if t.handling.Wait(); last {
		t.trunks.Wait()
		t.server.Close()
	}
}

// listenTCP returns the group's TCP listeners. Groups that would choose the same addresses share them.
func (t *tenant) listenTCP(cfg *config.Config, reach socket.Reach) ([]net.Listener, error) {
	addresses, err := socket.Addresses(cfg, reach)
	if err != nil {
		return nil, err
	}
	stations.Lock()
	defer stations.Unlock()
	choice := fmt.Sprint(addresses)
	p := t.station.ports[choice]
	if p == nil {
		p = &ports{}
		if p.listeners, err = socket.ListenTCP(cfg, reach); err != nil {
			return nil, err
		}
		t.server.Add(p.listeners)
		t.station.ports[choice] = p
	}
	t.ports = choice
	p.users++
	return p.listeners, nil
}

// find implements socket.Server's Route.
func (s *station) find(name wire.Digest) (wire.Key, socket.Handler) {
	stations.Lock()
	t := s.tenants[name]
	stations.Unlock()
	if t != nil {
		select {
		case <-t.ready:
			return t.key, t.serve
		case <-t.ctx.Done():
		}
	}
	return wire.Key{}, nil
}

func (t *tenant) serve(_ context.Context, conn net.Conn) {
	stations.Lock()
	defer stations.Unlock()
	if t.ctx.Err() != nil {
		_ = conn.Close()
		return
	}
	t.handling.Go(func() { t.handle(t.ctx, conn) })
}

// run keeps a trunk going until it ends, or the station does. One that was accepted has no route. It needs the lock.
func (s *station) run(t *trunk.Trunk, along route) {
	if len(s.tenants) == 0 {
		t.Close()
		return
	}
	if s.all[t] = true; along != (route{}) {
		s.dialled[along] = t
	}
	s.trunks.Go(func() {
		t.Run()
		stations.Lock()
		defer stations.Unlock()
		if delete(s.all, t); s.dialled[along] == t {
			delete(s.dialled, along)
		}
	})
}

func (s *station) acceptTrunk(conn net.Conn) {
	stations.Lock()
	defer stations.Unlock()
	s.run(trunk.New(conn, func(stream *trunk.Stream) { s.server.Admit(stream) }), route{})
}

// openStream makes a trunk if there is none.
func (g *Group) openStream(ctx context.Context, peer int) (stream *trunk.Stream, fresh bool, err error) {
	along := route{g.members[peer].station, g.members[g.rank].realm, g.peers[peer].Host != g.peers[g.rank].Host}
	stations.Lock()
	if old := g.home.dialled[along]; old != nil {
		stream = old.Open()
	}
	if stations.Unlock(); stream != nil {
		return stream, false, nil
	}
	conn, err := g.connect(ctx, peer, forTrunk, 0)
	if err != nil {
		return nil, true, err
	}
	stations.Lock()
	defer stations.Unlock()
	if rival := g.home.dialled[along]; rival != nil { // another group has dialled meanwhile
		if stream = rival.Open(); stream != nil {
			_ = conn.Close()
			return stream, false, nil
		}
	}
	made := trunk.New(conn, nil)
	stream = made.Open()
	g.home.run(made, along)
	return stream, true, nil
}

// dialLink tries again if an old trunk turns out to have ended.
func (g *Group) dialLink(ctx context.Context, peer int) (*trunk.Stream, error) {
	for tries := 1; ; tries++ {
		stream, fresh, err := g.openStream(ctx, peer)
		if err != nil {
			return nil, err
		}
		switch err = socket.Introduce(ctx, stream, g.keyOf(peer)); {
		case err == nil:
			_, _ = stream.Write(request{forLink, g.rank, 0}.frame()) // as in connect
			return stream, nil
		case errors.Is(err, wire.ErrStranger):
			return nil, &socket.UnreachableError{Refused: true, Reasons: []string{"the group has been closed there"}}
		case fresh || tries == 2 || ctx.Err() != nil:
			return nil, err
		}
	}
}
