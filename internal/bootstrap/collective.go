package bootstrap

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/rendezvous"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// AllGather returns every rank's bytes, in rank order; equal ones share memory. If it fails on one rank before all
// have called, it fails on all. At the deadline a *MissingError names the ranks that did not call.
func (g *Group) AllGather(ctx context.Context, mine []byte) (all [][]byte, err error) {
	everyone := make([]int, g.Size())
	for rank := range everyone {
		everyone[rank] = rank
	}
	err = g.withRendezvous(ctx, "all-gather", everyone, func(ctx context.Context, client *rendezvous.Client) (err error) {
		all, err = client.Exchange(ctx, mine)
		return err
	})
	return all, err
}

// Subgroup makes a new group of the members, which are listed in their new order. Only they call it, and the
// other ranks may be dead. The new group does not depend on this one. Errors use this group's rank numbers.
// Only calls with the same purpose meet.
func (g *Group) Subgroup(ctx context.Context, purpose string, members []int) (child *Group, err error) {
	rank := slices.Index(members, g.rank)
	sorted := slices.Compact(slices.Sorted(slices.Values(members)))
	if rank < 0 || len(sorted) < len(members) {
		return nil, fmt.Errorf("the members %v must include this rank, %d, and name no rank twice", members, g.rank)
	}
	if err := errors.Join(g.checkRank(sorted[0]), g.checkRank(sorted[len(sorted)-1])); err != nil {
		return nil, err
	}
	j := joiner{cfg: g.cfg, key: g.key, rank: rank, self: g.members[g.rank], proven: g.proven}
	err = g.withRendezvous(ctx, subgroupKind(purpose, members), members, func(ctx context.Context, client *rendezvous.Client) (err error) {
		child, err = j.form(ctx, client)
		return err
	})
	return child, err
}

func subgroupKind(purpose string, members []int) string {
	var e wire.Encoder
	for _, rank := range members {
		e.Int(rank)
	}
	digest := wire.DigestOf(purpose, string(e))
	return string(digest[:])
}

// withRendezvous connects the members to a rendezvous that the first of them holds, and runs work there.
func (g *Group) withRendezvous(ctx context.Context, kind string, members []int, work func(context.Context, *rendezvous.Client) error) error {
	digest := wire.DigestOf(kind, strconv.FormatUint(g.count(kind), 10))
	tag, holder, place := binary.BigEndian.Uint64(digest[:]), members[0], slices.Index(members, g.rank)
	// The holder may leave while relays still pass on its answer, so each connection looks out for its own far end.
	ctx, end := g.begin(ctx, holder, nil)
	defer end()
	route := rendezvous.NewRoute(ctx, "", hopsFrom(place, members))
	var own *rendezvous.Server
	if route.Hops[0].Rank == place {
		own = g.rendezvousServer(tag)
		defer g.holdRendezvous(ctx, tag, own, place, members)()
	}
	watched := new(atomic.Pointer[rendezvous.Client])
	if !g.serving() { // afterwards the rank's monitor warns, and can say more
		var stop func()
		watched, stop = watchJoining(g.cfg, g.rank, g.describe(holder))
		defer stop()
	}
	conn, route, err := route.Dial(ctx, g.rendezvousDialer(tag, ctx.Done()))
	if err != nil {
		if own != nil {
			own.Abandon(place)
		}
		return err
	}
	client := rendezvous.NewClient(conn, route, rendezvous.Claim{Rank: place, Size: len(members), Who: g.members[g.rank].describe(g.rank)})
	watched.Store(client)
	err = work(ctx, client)
	client.Leave(ctx, err)

	var missing *MissingError
	var departed *DepartedError
	switch {
	case err == nil:
	case errors.Is(ctx.Err(), context.Canceled) || g.open.Err() != nil:
		return g.blame(ctx, holder)
	case errors.As(err, &missing):
		for i, index := range missing.Ranks {
			missing.Ranks[i] = members[index]
		}
		slices.Sort(missing.Ranks)
	case errors.As(err, &departed):
		departed.Rank = members[departed.Rank]
	}
	return err
}

// hopsFrom returns the servers from a member to the holder. They start with its own, if it has one.
func hopsFrom(place int, members []int) (hops []rendezvous.Hop) {
	places := []int{0}
	if len(members) > rendezvous.Star {
		if places = slices.Collect(rendezvous.Ancestors(place)); place*rendezvous.FanOut+1 < len(members) {
			places = slices.Insert(places, 0, place)
		}
	}
	for _, place := range places {
		hops = append(hops, rendezvous.Hop{Rank: place, Address: strconv.Itoa(members[place])})
	}
	return hops
}

// rendezvousDialer makes connections that end soon after the rank at their far end departs, until done is closed.
// A forked child, or a host that is cut off, would leave them open.
func (g *Group) rendezvousDialer(tag uint64, done <-chan struct{}) rendezvous.Dialer {
	return func(ctx context.Context, hop rendezvous.Hop) (net.Conn, error) {
		peer, err := strconv.Atoi(hop.Address)
		if err != nil {
			return nil, wire.ErrMalformed
		}
		// A relay waits for as long as its children do, which a deadline here keeps SHOAL_TIMEOUT from overruling.
		ctx, cancel := context.WithTimeout(ctx, config.Forever)
		defer cancel()
		ctx, end := g.beginWith(ctx, peer)
		defer end()
		conn, err := g.reach(ctx, peer, forRendezvous, tag)
		if err != nil {
			return nil, err
		}
		go func() {
			select {
			case <-g.monitor.Gone(peer):
			case <-done:
				return
			}
			select {
			case <-time.After(lastDelivery):
				wire.StopReading(conn)
			case <-done:
			}
		}()
		return conn, nil
	}
}

// holdRendezvous is for a member with a server of its own, which the returned function ends. Until then the root is
// told of departures.
func (g *Group) holdRendezvous(ctx context.Context, tag uint64, server *rendezvous.Server, place int, members []int) (end func()) {
	stop := func() {}
	if place == 0 {
		places := make(map[int]int, len(members))
		for place, rank := range members {
			places[rank] = place
		}
		stop = g.monitor.Notify(func(rank int) {
			if place, member := places[rank]; member {
				server.Abandon(place)
			}
		})
	}
	return func() {
		stop()
		// A root that someone missed stays, to tell that rank what happened.
		if allCame := server.Retire(ctx, place); allCame || place > 0 {
			g.forgetServer(tag, server)
		}
	}
}

// rendezvousServer is set up by whoever comes first, so that a rank that does not call still relays for the others,
// and can be named like any of them.
func (g *Group) rendezvousServer(tag uint64) *rendezvous.Server {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.servers[tag] == nil {
		server := rendezvous.NewServer()
		server.Trouble, server.Who = g.home.server.Trouble, g.members[g.rank].describe(g.rank)
		server.Dial, server.OnRelayed = g.rendezvousDialer(tag, server.Ended()), func() { g.forgetServer(tag, server) }
		g.servers[tag] = server
	}
	return g.servers[tag]
}

func (g *Group) forgetServer(tag uint64, server *rendezvous.Server) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.servers[tag] == server {
		delete(g.servers, tag)
	}
}
