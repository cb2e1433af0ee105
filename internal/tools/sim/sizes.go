package sim

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/topo"
)

// These stand in for what a topology does not say of a GPU.
const typicalProcessors, typicalThreads = 128, 512

// describeEngine works out the transports, block counts and queue sizes that the engine would choose. Hosts are equal, so only the
// first has its devices described. Shared host memory has the sizes of PCIe.
func (c *Cluster) describeEngine(ways [][]topo.Connection) {
	m, vendor := c.hardware.Machine, driver.NVIDIA
	if m.Vendor() == topo.AMD {
		vendor = driver.AMD
	}
	devices, hostOf := make([]*driver.Info, c.Ranks()), make([]int, c.Ranks())
	for rank, g := range m.GPUs[:c.PerHost] {
		devices[rank] = &driver.Info{Vendor: vendor, Target: g.Arch, Processors: cmp.Or(g.Units, typicalProcessors), Threads: typicalThreads}
		binary.LittleEndian.PutUint64(devices[rank].UUID[:], uint64(rank))
	}
	for rank := range hostOf {
		hostOf[rank] = rank / c.PerHost
	}
	c.transports = conn.NewTransports(hostOf, func(rank, peer int) algo.Transport {
		if rank != peer && ways[rank%c.PerHost][peer%c.PerHost].Kind == topo.PCIe {
			return algo.PCIe
		}
		return algo.Fabric
	})
	c.sizes = conn.NewSizes(devices, c.transports, 0, nil)
}

// machine returns what selection would know of the cluster.
func (c *Cluster) machine() *algo.Machine {
	spec := c.Spec(plan.AllReduce, plan.Ring, 0)
	m := algo.OnGPUs(c.Ranks(), gpu.Describe(&c.sizes, c.transports), spec.Placement)
	if m.Slots = gpu.Slots(&c.sizes); c.Hosts > 1 {
		m.Adapters = algo.AdaptersOf(spec.Hosts, slices.Repeat(c.adapters, c.Hosts), true)
	}
	return m
}

// sliceBytes returns the data that fills one slot in each block of a channel, by protocol.
func (c *Cluster) sliceBytes(algorithm plan.Algorithm, program *plan.Program) (bytes [plan.NumProtocols]float64) {
	blocks := c.sizes.Blocks
	if entry := algo.Of(algorithm); entry == nil || entry.AllPairs {
		blocks = c.sizes.AllPairsBlocks
	}
	for protocol := plan.LL; protocol <= plan.Simple; protocol++ {
		_, slotBytes := c.sizes.Slots(protocol)
		bytes[protocol] = float64(max(1, blocks/max(1, len(program.Channels)))*program.SliceBytes(slotBytes)) * algo.Payload[protocol]
	}
	return bytes
}
