package conn

import (
	"context"

	"golang.org/x/sync/errgroup"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/lateness"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/proxy"
)

// Need is the slots that one block of a call uses with a peer, in one direction. Slots in memory are made for all blocks
// at once, and relays across the network one by one. A rank receives from itself in Results and Scratch, and its peers'
// Results count as sends.
type Need struct {
	Use         Use
	Sends       bool
	Peer, Block int
}

// whole returns the key under which a need is connected. Slots in memory are made for all blocks at once, under block 0.
func (t *Table) whole(need Need) Need {
	if t.To(need.Peer) != algo.Network {
		need.Block = 0
	}
	return need
}

// Has reports whether a need is connected.
func (t *Table) Has(need Need) bool {
	t.columns.mu.Lock()
	defer t.columns.mu.Unlock()
	return t.columns.connected[t.whole(need)]
}

func (t *Table) everything() []Need {
	needs := []Need{{Use: Scratch, Peer: t.rank}}
	if gpus := (algo.GPUs{Uses: t.Transports.Used()}); gpus.Only(algo.Fabric) || gpus.Only(algo.SharedHost) || t.Sizes.HostRanks > 0 {
		needs = append(needs, Need{Use: Results, Peer: t.rank})
		for _, peer := range t.Transports.Peers(t.rank, algo.Fabric, algo.SharedHost) {
			needs = append(needs, Need{Use: Results, Sends: true, Peer: peer})
		}
	}
	for _, use := range [...]Use{Collectives, Transfers} {
		for peer := range t.size {
			for block := 0; block < t.blocksTo(use, peer) && peer != t.rank; block++ {
				needs = append(needs, Need{use, true, peer, block}, Need{use, false, peer, block})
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

// columnKey names the column that holds the slots' addresses.
func (n Need) columnKey() columnKey {
	if n.Use == Transfers {
		return columnKey{Transfers, n.Peer}
	}
	return columnKey{Collectives, n.Peer}
}

// lacking returns what is not yet connected, each once.
func (t *Table) lacking(needs []Need) (lacking []Need) {
	listed := map[Need]bool{}
	for _, need := range needs {
		if need = t.whole(need); !listed[need] && !t.Has(need) {
			lacking, listed[need] = append(lacking, need), true
		}
	}
	return lacking
}

func (t *Table) connect(ctx context.Context, needs []Need) error {
	needs = t.lacking(needs)
	changed := map[columnKey]*column{}
	for _, need := range needs {
		key := need.columnKey()
		if err := t.makeColumn(key.use, key.peer); err != nil {
			return err
		}
		changed[key] = t.column(key.use, key.peer)
	}
	connecting, ctx := errgroup.WithContext(ctx)
	var routes []proxy.Route
	for _, need := range needs {
		if paths := changed[need.columnKey()].paths; t.To(need.Peer) == algo.Network {
			routes = append(routes, proxy.Route{
				Peer: need.Peer, Channel: t.channelOf(need.Use, need.Block), Sends: need.Sends, Path: &paths[need.Block],
				Rationed: need.Use == Transfers || len(changed) > kernels.MaxMembers,
			})
		} else {
			connecting.Go(func() error { return t.connectMemory(ctx, need, paths) })
		}
	}
	if routes != nil {
		connecting.Go(func() error { return t.Proxy.Connect(ctx, routes) })
	}
	if err := connecting.Wait(); err != nil {
		return err
	}
	// Running kernels read the paths too, but only the fields that this does not change.
	for _, c := range changed {
		if err := t.Heap.Upload(c.address, memory.Bytes(c.paths)); err != nil {
			return err
		}
	}
	t.columns.mu.Lock()
	defer t.columns.mu.Unlock()
	for _, need := range needs {
		t.columns.connected[need] = true
	}
	return nil
}

func (t *Table) connectMemory(ctx context.Context, need Need, paths []kernels.Path) error {
	slots, err := t.locate(ctx, need)
	if err != nil {
		return err
	}
	for block := range t.blocksTo(need.Use, need.Peer) {
		switch path, at := &paths[block], slots+uintptr(block*t.blockBytes(need.Use, need.Peer)); {
		case need.Use == Results:
			path.Results = at
		case need.Sends:
			path.OutSlots = at
		default:
			path.InSlots = at
		}
	}
	return nil
}

func (t *Table) locate(ctx context.Context, need Need) (driver.Ptr, error) {
	if !need.Sends {
		own, err := t.ownRegion(need.Use, need.Peer)
		if err != nil {
			return 0, err
		}
		return own.Address, nil
	}
	defer lateness.Watch(t.Config, t.Group.Subject(), "a call that connects to it", func(context.Context) string {
		return t.Group.Who(need.Peer).Subject() + " does not answer"
	})()
	return t.mapRegion(ctx, need.Use, need.Peer)
}
