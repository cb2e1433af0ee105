// Package conn connects a rank's kernels with its peers'. Each pair of ranks has its own transport: peer memory, else
// pinned host memory that both map, else the network through the proxy.
//
// Block b of a rank talks only to block b of its peers, over a path. Inside a machine a path's flags exist from the
// start. All else is made when a call first needs it, so a rank holds nothing for a distant peer that it does not use.
// Slots lie in the receiver's memory, so data is pushed.
package conn

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/proxy"
	"github.com/shoal/shoal/internal/topo"
)

// Use is what some memory of a connection is for.
type Use uint8

// The uses. The first two have paths of their own, so sends and receives need no order with collectives.
const (
	Collectives Use = iota
	Transfers
	// Results is where a rank leaves the sums of the two-shot kernel, for all peers to read.
	Results
	// Scratch is a plan's, and private.
	Scratch
	deviceFlags
	hostFlags
)

func (u Use) hasSlots() bool { return u != deviceFlags && u != hostFlags }

// Options describes a rank to its table.
type Options struct {
	Group   *bootstrap.Group
	Monitor *health.Monitor
	Config  *config.Config
	// Devices holds every rank's GPU, or nil. It has passed CheckDevices.
	Devices []*driver.Info
	// Heap is nil on a rank without a GPU, which only takes part in choosing.
	Heap  *mem.Heap
	Probe driver.Kernel
	// Machine returns the topology, with the GPUs' own links if asked.
	Machine   func(withLinks bool) *topo.Machine
	HostPeers *HostPeers
	// OpenNetwork is collective, and is called if some pair needs the network.
	OpenNetwork func(ctx context.Context, channels, frameBytes int) (*net.Transport, error)
}

// Table is a rank's connections. It is safe for concurrent use.
type Table struct {
	Options
	Sizes      Sizes
	Transports Transports
	// Proxy is nil unless some peer of this rank is across the network.
	Proxy *proxy.Proxy
	// Seat is this rank's place among those of its machine.
	Seat int

	rank, size int
	machine    []int
	flags      flags
	regions    regions
	columns    columns

	// mu orders connecting, and guards the columns' paths and the needs that Resume is to connect.
	mu             sync.Mutex
	suspended      []Need
	suspendedBytes atomic.Int64
}

// Open is collective, and chooses and tests the transport of each pair. A failure that the caller has already had makes all
// ranks fail.
func Open(ctx context.Context, options Options, failure error) (*Table, error) {
	t := &Table{Options: options, rank: options.Group.Rank(), size: options.Group.Size()}
	t.machine = machinesOf(t.machineOf())[t.rank]
	t.Seat = t.seatOf(t.rank)
	var row []algo.Transport
	if failure == nil {
		row, failure = t.propose()
	}
	if err := t.settle(ctx, row, failure); err != nil {
		return nil, err
	}
	// The probe needs the flags, so demoting a pair must not add blocks.
	t.flags = newFlags(&t.Sizes, len(t.machine))
	t.serveRegions()
	if err := agree.Succeeded(ctx, t.Group, nil); err != nil {
		return nil, err
	}
	if err := t.provePeerMemory(ctx); err != nil {
		return nil, err
	}
	var network *net.Transport
	if t.Transports.Used()[algo.Network] {
		var err error
		if network, err = t.OpenNetwork(ctx, t.channelOf(Transfers, t.Sizes.Transfers[algo.Network].Blocks), t.Sizes.NetworkSlotBytes); err != nil {
			return nil, err
		}
	}
	if t.Heap != nil {
		failure = t.layPaths(ctx, network)
	}
	if err := agree.Succeeded(ctx, t.Group, failure); err != nil {
		return nil, err
	}
	if t.Proxy != nil {
		t.Proxy.Start()
	}
	return t, nil
}

// settle exchanges each rank's view of the transports, and leaves all ranks with the same transports and sizes.
func (t *Table) settle(ctx context.Context, row []algo.Transport, failure error) error {
	rows, err := agree.Exchange(ctx, t.Group, row, failure)
	if err != nil {
		return err
	}
	t.regions.mu.Lock()
	defer t.regions.mu.Unlock()
	machines := machinesOf(t.machineOf())
	t.Transports = NewTransports(t.machineOf(), func(rank, peer int) algo.Transport { return rows[rank][slices.Index(machines[rank], peer)] })
	t.Sizes = t.flags.sizesFor(t.Devices, t.Transports, t.Config.MaxBlocks, t.HostPeers)
	return nil
}

// channelOf returns the network's channel for a block.
func (t *Table) channelOf(use Use, block int) int {
	if use == Transfers {
		return t.Sizes.WideBlocks + block
	}
	return block
}

func (t *Table) blocksOf(use Use) int {
	if use == Transfers {
		return t.Sizes.TransferBlocks
	}
	return t.Sizes.WideBlocks
}

func (t *Table) machineOf() []int {
	machineOf := make([]int, t.size)
	for rank, peer := range t.Group.Peers() {
		machineOf[rank] = peer.Machine
	}
	return machineOf
}

func (t *Table) seatOf(peer int) int { return slices.Index(t.machine, peer) }

// To returns the transport to a peer.
func (t *Table) To(peer int) algo.Transport { return t.Transports.Between(t.rank, peer) }

// layPaths gives the paths inside the machine their flags.
func (t *Table) layPaths(ctx context.Context, network *net.Transport) (err error) {
	if err := errors.Join(t.mapFlags(ctx, t.Transports.Peers(t.rank, algo.SharedHost), hostFlags)...); err != nil {
		return err
	}
	if t.Transports.distant(t.rank) > 0 {
		options := proxy.Options{
			Heap: t.Heap, Monitor: t.Monitor, Network: network, Config: t.Config, Rank: t.rank, Group: t.Group,
		}
		if t.HostPeers == nil { // or else the network is the host engines'
			options.Fabric = t.Transports.Peers(t.rank, algo.Fabric)
		}
		if t.Proxy, err = proxy.New(options); err != nil {
			return err
		}
	}
	if err := t.layMachineColumns(); err != nil {
		return err
	}
	// In a context that ranks share, a later copy could be queued behind a peer's kernel that waits for this rank.
	var needs []Need
	if t.Heap.SharedContext {
		needs = t.everything()
	}
	return t.connect(ctx, needs)
}

// StopProxy is Proxy.Stop, if there is one.
func (t *Table) StopProxy() {
	if t.Proxy != nil {
		t.Proxy.Stop()
	}
}

// Close returns once no call is connecting. The monitor must have been stopped. The heap still holds the memory.
func (t *Table) Close() {
	t.StopProxy()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.columns.spare = nil
}
