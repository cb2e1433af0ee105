package bootstrap

import (
	"context"
	"fmt"
	"net"
	"slices"

	"github.com/shoal/shoal/internal/bootstrap/rendezvous"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// With several IDs, each one's process admits a share of the ranks. The first is the root, and the others are relays
// in a tree below it.

// entrance is a rank's connection to the process that admits it.
type entrance struct {
	conn  net.Conn
	route rendezvous.Route
	point rendezvousPoint
	index int // of the ID
}

// distinctIDs checks the IDs and drops repeats. IDs that name an address have no process behind them, so one is enough.
func distinctIDs(ids []ID) (distinct []ID, _ error) {
	seen := map[ID]bool{}
	for index, id := range ids {
		i, err := decodeID(id)
		switch {
		case err != nil && len(ids) > 1:
			return nil, fmt.Errorf("ID %d of %d: %w", index, len(ids), err)
		case err != nil:
			return nil, err
		case index == 0 || !seen[id] && i.commID == "":
			seen[id], distinct = true, append(distinct, id)
		}
	}
	return distinct, nil
}

// shareOf returns the index of the ID that admits a rank. The shares are NCCL's, runs of ranks with the longer ones
// first, because programs make each ID in a rank of its own share.
func shareOf(rank, size, ids int) int {
	short, longer := size/ids, size%ids
	if rank < longer*(short+1) {
		return rank / (short + 1)
	}
	return longer + (rank-longer*(short+1))/short
}

// enter connects to the process that admits this rank.
func (p rendezvousPoint) enter(ctx context.Context, cfg *config.Config, rank, size int) (e entrance, err error) {
	hops, indices, tree := []rendezvous.Hop{{Rank: rendezvous.NoRank}}, []int{0}, ""
	if p.ids != nil {
		share := shareOf(rank, size, len(p.ids))
		hops, indices = nil, slices.AppendSeq([]int{share}, rendezvous.Ancestors(share))
		for _, index := range indices {
			hops = append(hops, hopOfID(p.ids[index], index, size))
		}
		tree = digestOfIDs(p.ids)
	}
	var passedOver error
	e.conn, e.route, err = rendezvous.NewRoute(ctx, tree, hops).Dial(ctx, func(ctx context.Context, hop rendezvous.Hop) (conn net.Conn, err error) {
		if hop == hops[len(hops)-1] {
			return p.dial(ctx, cfg, rank, size)
		}
		if conn, err = dialID(ctx, hop); err != nil {
			passedOver = fmt.Errorf("cannot reach %s: %w", hop.Name, err)
		}
		return conn, err
	})
	if err != nil {
		return entrance{}, err
	}
	if passedOver != nil {
		cfg.Logger().Warn("joining through another ID", "reason", passedOver)
	}
	if e.point, e.index = p, indices[len(hops)-len(e.route.Hops)]; e.index > 0 {
		i, _ := decodeID(p.ids[e.index]) // it has been checked
		e.point = i.point()
	}
	return e, nil
}

func digestOfIDs(ids []ID) string {
	texts := make([]string, len(ids))
	for i := range ids {
		texts[i] = string(ids[i][:])
	}
	digest := wire.DigestOf(texts...)
	return string(digest[:])
}

// hopOfID returns the hop to the process that made an ID. Its address includes the number of ranks, because a dialler may
// have to queue behind them all.
func hopOfID(id ID, index, size int) rendezvous.Hop {
	var e wire.Encoder
	e.Bytes(id[:])
	e.Int(size)
	return rendezvous.Hop{Rank: rendezvous.NoRank, Name: fmt.Sprint("the process that made ID ", index), Address: string(e)}
}

// dialID reaches the process behind a hopOfID.
func dialID(ctx context.Context, hop rendezvous.Hop) (net.Conn, error) {
	var id ID
	d := wire.NewDecoder([]byte(hop.Address))
	copy(id[:], d.Bytes())
	i, err := decodeID(id)
	if err != nil {
		return nil, err
	}
	p := i.point()
	return socket.DialAmong(ctx, p.key, p.endpoints(), d.Int(MaxRanks))
}
