package bootstrap

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shoal/shoal/internal/bootstrap/rendezvous"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/watch"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// probeTime is how long a joining rank tries to reach a neighbour on another machine.
const probeTime = 30 * time.Second

// joiner is a rank that is about to become part of a group.
type joiner struct {
	cfg    *config.Config
	key    wire.Key
	rank   int
	self   member
	proven netip.Addr // see socket.Reach
}

// form makes a group of the ranks at a rendezvous. They exchange who they are; then, if they are on several hosts,
// their TCP addresses; and then, if they are on several machines, whether those addresses work.
func (j joiner) form(ctx context.Context, client *rendezvous.Client) (*Group, error) {
	if j.self.nonce = rand.Text(); j.self.place.job == "" {
		j.self.place = claimPlace(ctx, j.self.realm)
	}
	home, err := moveIn(j.cfg, j.self)
	if err != nil {
		return nil, err
	}
	j.self.station = home.name
	g := &Group{
		cfg: j.cfg, rank: j.rank, proven: j.proven, home: home,
		calls: map[string]uint64{}, servers: map[uint64]*rendezvous.Server{}, reached: map[string]netip.Addr{},
	}
	if err = g.exchangeMembers(ctx, client, j.self); err == nil {
		err = g.exchangeAddresses(ctx, client)
	}
	if err != nil {
		home.moveOut()
		return nil, err
	}
	g.key = j.key.Derive(g.members[0].nonce)
	g.serve()
	if err := g.probe(ctx, client); err != nil {
		_ = g.Close(nil)
		return nil, err
	}
	g.monitor.Start()
	openGroups.add(g)
	return g, nil
}

func (g *Group) exchangeMembers(ctx context.Context, client *rendezvous.Client, self member) error {
	records, err := client.Exchange(ctx, self.encode())
	if err != nil {
		return err
	}
	g.members = make([]member, len(records))
	for rank, record := range records {
		if g.members[rank], err = decodeMember(record); err != nil {
			return fmt.Errorf("rank %d: %w", rank, err)
		}
	}
	mergeMachines(g.members)
	g.peers = locate(g.members)
	g.settlePlaces()
	return nil
}

func (g *Group) exchangeAddresses(ctx context.Context, client *rendezvous.Client) error {
	if !slices.ContainsFunc(g.peers, func(p Peer) bool { return p.Host != 0 }) {
		return nil
	}
	listeners, err := g.home.listenTCP(g.cfg, socket.Reach{OtherMachines: g.spansMachines(), Proven: g.proven})
	if err != nil {
		return err
	}
	g.listeners = listeners
	var e wire.Encoder
	encodeAddresses(&e, listenerAddresses(listeners))
	records, err := client.Exchange(ctx, e)
	if err != nil {
		return err
	}
	for rank, record := range records {
		d := wire.NewDecoder(record)
		if g.addresses = append(g.addresses, decodeAddresses(d)); d.Err() != nil {
			return fmt.Errorf("rank %d: %w", rank, d.Err())
		}
	}
	return nil
}

func (g *Group) serve() {
	g.open, g.cancel = context.WithCancel(context.Background())
	processes := make([]watch.Process, g.Size())
	for rank, m := range g.members {
		if g.sharesMachine(rank) {
			processes[rank] = m.process
		}
	}
	g.monitor = watch.New(watch.Options{
		Rank: g.rank, Processes: processes, PeerTimeout: g.cfg.PeerTimeout, GivesUpStopped: g.cfg.GivesUpStopped(), Log: g.cfg.Logger(),
		Large: g.Size() > SmallGroup, DialLink: g.dialLink,
		StationOf: func(rank int) string { return fmt.Sprint(g.members[rank].station, " ", g.members[g.rank].realm) },
		DialLifeline: func(ctx context.Context, peer int, number uint64) (net.Conn, error) {
			return g.connect(ctx, peer, forLifeline, number)
		},
	})
	g.home.key, g.home.handle = g.keyOf(g.rank), g.handle
	close(g.home.ready)
}

// probe makes a wrong interface or a firewall an error now. Later it would look like a rank that has died.
func (g *Group) probe(ctx context.Context, client *rendezvous.Client) error {
	if !g.spansMachines() {
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, probeTime)
	defer cancel()
	probes, limited := errgroup.WithContext(limited)
	for _, peer := range watch.Neighbours(g.rank, g.Size()) {
		probes.Go(func() error {
			conn, err := g.connect(limited, peer, forProbe, 0)
			if err != nil {
				return g.unreachable(peer, err)
			}
			return conn.Close()
		})
	}
	// Nobody leaves before all have finished, or the others would fail to reach it too.
	own := probes.Wait()
	var complaint []byte
	if own != nil {
		complaint = []byte(own.Error())
	}
	complaints, err := client.Exchange(ctx, complaint)
	if own != nil {
		return own
	}
	if rank := slices.IndexFunc(complaints, func(c []byte) bool { return len(c) > 0 }); rank >= 0 {
		return fmt.Errorf("%s %s", g.describe(rank), complaints[rank])
	}
	return err
}

func (g *Group) sharesMachine(rank int) bool {
	return g.members[rank].machine == g.members[g.rank].machine
}

func (g *Group) spansMachines() bool {
	return slices.ContainsFunc(g.members, func(m member) bool { return m.machine != g.members[0].machine })
}

func listenerAddresses(listeners []net.Listener) []netip.AddrPort {
	addresses := make([]netip.AddrPort, len(listeners))
	for i, listener := range listeners {
		addresses[i] = socket.AddrPort(listener.Addr())
	}
	return addresses
}
