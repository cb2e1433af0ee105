package bootstrap

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/shoal/shoal/internal/bootstrap/rendezvous"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// AllGather returns every rank's bytes, in rank order. If it fails on one rank before all have called, it
// fails on all. At the deadline a *MissingError names the ranks that did not call.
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
	err = g.withRendezvous(ctx, fmt.Sprint(purpose, members), members, func(ctx context.Context, client *rendezvous.Client) (err error) {
		child, err = j.form(ctx, client)
		return err
	})
	return child, err
}

// withRendezvous connects the members to a rendezvous that the first of them holds, and runs work there.
func (g *Group) withRendezvous(ctx context.Context, kind string, members []int, work func(context.Context, *rendezvous.Client) error) error {
	digest := wire.DigestOf(kind, strconv.FormatUint(g.count(kind), 10))
	tag, holder := binary.BigEndian.Uint64(digest[:]), members[0]
	ctx, end := g.beginWith(ctx, holder)
	defer end()
	if holder == g.rank {
		defer g.holdRendezvous(ctx, tag, members)()
	}
	watched := new(atomic.Pointer[rendezvous.Client])
	if !g.serving() { // afterwards the rank's monitor warns, and can say more
		var stop func()
		watched, stop = watchJoining(g.cfg, g.rank, g.members[holder].describe(holder))
		defer stop()
	}
	conn, err := g.reach(ctx, holder, forRendezvous, tag)
	if err != nil {
		return err
	}
	client := rendezvous.NewClient(conn, rendezvous.Claim{
		Rank: slices.Index(members, g.rank), Size: len(members), Who: g.members[g.rank].describe(g.rank),
	})
	watched.Store(client)
	err = work(ctx, client)
	client.Leave(ctx, err)

	var missing *MissingError
	var departed *DepartedError
	switch {
	case err == nil:
	case errors.Is(err, rendezvous.ErrNoAnswer) || errors.Is(ctx.Err(), context.Canceled) || g.open.Err() != nil:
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

// holdRendezvous tells a rendezvous of departures until the returned function ends it.
func (g *Group) holdRendezvous(ctx context.Context, tag uint64, members []int) (end func()) {
	server := g.rendezvousServer(tag)
	for index, rank := range members {
		go func() {
			select {
			case <-g.monitor.Gone(rank):
				server.Abandon(index)
			case <-server.Ended():
			}
		}()
	}
	return func() {
		server.Abandon(0)
		// A rendezvous that someone missed stays, to tell that rank what happened.
		if server.Close(ctx) {
			g.mu.Lock()
			defer g.mu.Unlock()
			delete(g.servers, tag)
		}
	}
}

// rendezvousServer is set up by whoever comes first, so that a holder that does not call can be named like any other rank.
func (g *Group) rendezvousServer(tag uint64) *rendezvous.Server {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.servers[tag] == nil {
		g.servers[tag] = rendezvous.NewServer()
		g.servers[tag].Trouble = g.server.Trouble
	}
	return g.servers[tag]
}
