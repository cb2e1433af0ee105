package conn

import (
	"context"
	"fmt"
	"iter"
	"math/bits"

	"golang.org/x/sync/errgroup"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/lateness"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/proxy"
)

// Peers is a set of ranks, with a bit for each.
type Peers uint64

// Only returns the set of one rank.
func Only(rank int) Peers { return 1 << rank }

// All yields the ranks in order.
func (p Peers) All() iter.Seq[int] {
	return func(yield func(int) bool) {
		for ; p != 0 && yield(bits.TrailingZeros64(uint64(p))); p &= p - 1 {
		}
	}
}

// Need is the slots that one block of a call uses. Slots in memory are made for all blocks at once, and relays across
// the network one by one. A rank receives from itself in Results and Scratch, and reads its peers' Results under Send.
type Need struct {
	Use           Use
	Block         int
	Send, Receive Peers
}

// Others returns every rank but this one.
func (t *Table) Others() Peers { return (Only(t.size) - 1) &^ Only(t.rank) }

// Lacking appends what is not yet connected of a need. It takes no lock, and allocates only if it appends.
func (t *Table) Lacking(needs []Need, need Need) []Need {
	have := &t.connected[need.Use][need.Block]
	need.Send, need.Receive = need.Send&^Peers(have.send.Load()), need.Receive&^Peers(have.receive.Load())
	if need.Send|need.Receive == 0 {
		return needs
	}
	return append(needs, need)
}

func (t *Table) everything() []Need {
	needs := []Need{{Use: Scratch, Receive: Only(t.rank)}}
	if gpus := (algo.GPUs{Uses: t.Transports.Used()}); gpus.Only(algo.Fabric) || gpus.Only(algo.SharedHost) {
		needs = append(needs, Need{Use: Results, Send: t.Others(), Receive: Only(t.rank)})
	}
	for _, use := range [...]Use{Collectives, Transfers} {
		for peer := range t.Others().All() {
			for block := range t.blocksTo(use, peer) {
				needs = append(needs, Need{use, block, Only(peer), Only(peer)})
			}
		}
	}
	return needs
}

// Connect makes the slots. Peers need not be in any call, and no capture is disturbed. A failure is the communicator's.
func (t *Table) Connect(ctx context.Context, needs []Need) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	err := t.Monitor.Guard(ctx, func(ctx context.Context) error { return t.connect(ctx, needs) })
	if err != nil {
		return t.Monitor.Fail(err)
	}
	return nil
}

// end is one direction of the slots for a peer.
type end struct {
	use   Use
	peer  int
	sends bool
}

// relayed is one direction of one block's path across the network.
type relayed struct {
	end
	block int
}

func (t *Table) connect(ctx context.Context, needs []Need) error {
	ends, relays := t.sortOut(needs)
	connecting, ctx := errgroup.WithContext(ctx)
	for e := range ends {
		connecting.Go(func() error { return t.connectEnd(ctx, e) })
	}
	connecting.Go(func() error { return t.connectRelays(ctx, relays) })
	if err := connecting.Wait(); err != nil {
		return err
	}
	// Running kernels read the table too, but only entries that stay as they are.
	if err := t.Heap.Upload(t.onDevice.Address, memory.Bytes(t.paths)); err != nil {
		return err
	}
	for e := range ends {
		for block := range t.connected[e.use] {
			t.markConnected(e, block)
		}
	}
	for r := range relays {
		t.markConnected(r.end, r.block)
	}
	return nil
}

func (t *Table) sortOut(needs []Need) (ends map[end]bool, relays map[relayed]bool) {
	ends, relays = map[end]bool{}, map[relayed]bool{}
	var lacking []Need
	for _, need := range needs {
		lacking = t.Lacking(lacking, need)
	}
	for _, need := range lacking {
		for sends, peers := range map[bool]Peers{true: need.Send, false: need.Receive} {
			for peer := range peers.All() {
				if t.To(peer) == algo.Network {
					relays[relayed{end{need.Use, peer, sends}, need.Block}] = true
				} else {
					ends[end{need.Use, peer, sends}] = true
				}
			}
		}
	}
	return ends, relays
}

func (t *Table) markConnected(e end, block int) {
	if have := &t.connected[e.use][block]; e.sends {
		have.send.Or(uint64(Only(e.peer)))
	} else {
		have.receive.Or(uint64(Only(e.peer)))
	}
}

func (t *Table) connectEnd(ctx context.Context, e end) error {
	slots, err := t.locate(ctx, e)
	if err != nil {
		return err
	}
	for block := range t.blocksTo(e.use, e.peer) {
		path, at := t.path(e.use, block, e.peer), slots+uintptr(block*t.blockBytes(e.use, e.peer))
		switch {
		case e.use == Results:
			path.Results = at
		case e.sends:
			path.OutSlots = at
		default:
			path.InSlots = at
		}
	}
	return nil
}

func (t *Table) locate(ctx context.Context, e end) (driver.Ptr, error) {
	if !e.sends {
		own, err := t.ownRegion(e.use, e.peer)
		if err != nil {
			return 0, err
		}
		return own.Address, nil
	}
	defer lateness.Watch(t.Config, t.rank, "a call that connects to it", func(context.Context) string {
		peer := t.Group.Peers()[e.peer]
		return fmt.Sprintf("Rank %d (%s, pid %d) does not answer", e.peer, peer.Hostname, peer.PID)
	})()
	return t.mapRegion(ctx, e.use, e.peer)
}

func (t *Table) connectRelays(ctx context.Context, relays map[relayed]bool) error {
	if len(relays) == 0 {
		return nil
	}
	var routes []proxy.Route
	for r := range relays {
		routes = append(routes, proxy.Route{Peer: r.peer, Channel: t.channelOf(r.use, r.block), Sends: r.sends, Path: t.path(r.use, r.block, r.peer)})
	}
	return t.Proxy.Connect(ctx, routes)
}
