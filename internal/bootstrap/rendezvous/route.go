package rendezvous

import (
	"context"
	"iter"
	"net"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// NoRank is the Rank of a Hop that is known only as the holder of a rendezvous.
const NoRank = -1

// longestPatience is how long a relay may take to accept a connection, unless a deadline is near.
const longestPatience = 5 * time.Second

// Hop is a server on the way to the root.
type Hop struct {
	Rank    int    // whose process runs it
	Name    string // describes it in errors, if it has NoRank and is one of several
	Address string // for a Dialer
}

// Dialer connects to a server.
type Dialer func(ctx context.Context, hop Hop) (net.Conn, error)

// Route is the way to the root. A server learns its own place from the first route that leads through it, and so
// needs no word from its own rank.
type Route struct {
	Hops []Hop // the root is last
	// Tree is the same in all routes of a rendezvous. Routes that differ in it might form a cycle.
	Tree     string
	patience time.Duration
}

// NewRoute returns a route that leaves time to go round every relay before ctx ends.
func NewRoute(ctx context.Context, tree string, hops []Hop) Route {
	r := Route{Hops: hops, Tree: tree, patience: longestPatience}
	if deadline, ok := ctx.Deadline(); ok {
		r.patience = max(0, min(r.patience, time.Until(deadline)/8))
	}
	return r
}

// Ancestors yields the nodes above one in a tree that is numbered level by level, nearest first.
func Ancestors(node int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for above := node; above > 0; {
			if above = (above - 1) / FanOut; !yield(above) {
				return
			}
		}
	}
}

// Dial connects to the first hop that answers, and returns the route from there. Any server takes any rank, so a
// relay that is stopped or out of reach is simply passed over. The error is the root's.
func (r Route) Dial(ctx context.Context, dial Dialer) (net.Conn, Route, error) {
	for ; len(r.Hops) > 1; r.Hops = r.Hops[1:] {
		limited, cancel := context.WithTimeout(ctx, r.patience)
		conn, err := dial(limited, r.Hops[0])
		if cancel(); err == nil {
			return conn, r, nil
		}
	}
	conn, err := dial(ctx, r.Hops[0])
	return conn, r, err
}

// lost is the fault of those below a server that has hung up, or that is silent when time is up.
func (h Hop) lost(silent bool) fault {
	switch {
	case h.Rank == NoRank && h.Name == "":
		return fault{cause: causeNoAnswer}
	case h.Rank == NoRank:
		return fault{cause: causeNoAnswer, text: " from " + h.Name}
	case silent:
		return fault{cause: causeMissing, ranks: []int{h.Rank}}
	}
	return departed(h.Rank)
}

func (h Hop) encode(e *wire.Encoder) {
	e.Int(h.Rank - NoRank)
	e.Text(h.Name)
	e.Text(h.Address)
}

func decodeHop(d *wire.Decoder) Hop {
	return Hop{Rank: d.Int(wire.MaxRanks) + NoRank, Name: d.Text(), Address: d.Text()}
}

func encodeHops(e *wire.Encoder, hops []Hop) {
	e.Int(len(hops))
	for _, hop := range hops {
		hop.encode(e)
	}
}

func decodeHops(d *wire.Decoder) (hops []Hop) {
	for range d.Count() {
		hops = append(hops, decodeHop(d))
	}
	return hops
}

func (r Route) encode(e *wire.Encoder) {
	encodeHops(e, r.Hops)
	e.Text(r.Tree)
	e.Int(int(r.patience.Milliseconds()))
}

func decodeRoute(d *wire.Decoder) Route {
	return Route{decodeHops(d), d.Text(), time.Duration(d.Int(int(longestPatience.Milliseconds()))) * time.Millisecond}
}
