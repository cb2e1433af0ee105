package bootstrap

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/shoal/shoal/internal/bootstrap/gather"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// AllGather returns every rank's bytes, in rank order. If it fails on one rank before all have called, it
// fails on all. At the deadline a *MissingError names the ranks that did not call.
func (g *Group) AllGather(ctx context.Context, mine []byte) (all [][]byte, err error) {
	everyone := make([]int, g.Size())
	for rank := range everyone {
		everyone[rank] = rank
	}
	err = g.convene(ctx, "all-gather", everyone, func(ctx context.Context, seat *gather.Seat) (err error) {
		all, err = seat.Exchange(ctx, mine)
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
	a := applicant{cfg: g.cfg, key: g.key, rank: rank, self: g.members[g.rank], proven: g.proven}
	err = g.convene(ctx, fmt.Sprint(purpose, members), members, func(ctx context.Context, seat *gather.Seat) (err error) {
		child, err = a.form(ctx, seat)
		return err
	})
	return child, err
}

// convene seats the members at a table that the first of them keeps, and runs work there.
func (g *Group) convene(ctx context.Context, kind string, members []int, work func(context.Context, *gather.Seat) error) error {
	digest := wire.DigestOf(kind, strconv.FormatUint(g.count(kind), 10))
	tag, keeper := binary.BigEndian.Uint64(digest[:]), members[0]
	ctx, end := g.beginWith(ctx, keeper)
	defer end()
	if keeper == g.rank {
		defer g.keepTable(ctx, tag, members)()
	}
	watched := new(atomic.Pointer[gather.Seat])
	if !g.serving() { // afterwards the rank's monitor warns, and can say more
		var stop func()
		watched, stop = watchJoining(g.cfg, g.rank, g.members[keeper].describe(keeper))
		defer stop()
	}
	conn, err := g.reach(ctx, keeper, forTable, tag)
	if err != nil {
		return err
	}
	seat := gather.Sit(conn, gather.Claim{
		Rank: slices.Index(members, g.rank), Size: len(members), Who: g.members[g.rank].describe(g.rank),
	})
	watched.Store(seat)
	err = work(ctx, seat)
	seat.Leave(ctx, err)

	var missing *MissingError
	var departed *DepartedError
	switch {
	case err == nil:
	case errors.Is(err, gather.ErrNoAnswer) || errors.Is(ctx.Err(), context.Canceled) || g.open.Err() != nil:
		return g.blame(ctx, keeper)
	case errors.As(err, &missing):
		for i, seat := range missing.Ranks {
			missing.Ranks[i] = members[seat]
		}
		slices.Sort(missing.Ranks)
	case errors.As(err, &departed):
		departed.Rank = members[departed.Rank]
	}
	return err
}

// keepTable tells a table of departures until the returned function clears it away.
func (g *Group) keepTable(ctx context.Context, tag uint64, members []int) (clearAway func()) {
	table := g.table(tag)
	for seat, rank := range members {
		go func() {
			select {
			case <-g.monitor.Gone(rank):
				table.Abandon(seat)
			case <-table.Ended():
			}
		}()
	}
	return func() {
		table.Abandon(0)
		// A table that someone missed stays, to tell that rank what happened.
		if table.Close(ctx) {
			g.mu.Lock()
			defer g.mu.Unlock()
			delete(g.tables, tag)
		}
	}
}

// table is set up by whoever comes first, so that a keeper that does not call can be named like any other rank.
func (g *Group) table(tag uint64) *gather.Table {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.tables[tag] == nil {
		g.tables[tag] = gather.NewTable()
		g.tables[tag].Trouble = g.server.Trouble
	}
	return g.tables[tag]
}
