package conn_test

import (
	"math/bits"
	"slices"
	"testing"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tune"
)

// Each row has the calls that selection makes of all-reduces from 8 bytes to 8 GiB, together.
func TestAnAllReduceHoldsLittleOnAnyNumberOfHosts(t *testing.T) {
	const each = 8
	for _, c := range []struct {
		name  string
		model driver.Info
		// blocks is as on one host, up to 64.
		hosts, blocks int
	}{
		{"H100", conn.H100, 2, 32}, {"H100", conn.H100, 32, 32}, {"H100", conn.H100, 2048, 32}, {"B200", conn.B200, 2048, 64},
		{"MI300X", conn.MI300X, 2, 64}, {"MI300X", conn.MI300X, 2048, 64}, {"MI355X", conn.MI355X, 2048, 64},
		// Here both the trees and the ring get all blocks.
		{"B200", conn.B200, 32, 64}, {"MI300X", conn.MI300X, 13, 64}, {"MI300X", conn.MI300X, 32, 64},
	} {
		ranks := each * c.hosts
		hostOf := make([]int, ranks)
		for rank := range hostOf {
			hostOf[rank] = rank / each
		}
		transports := conn.NewTransports(hostOf, func(int, int) algo.Transport { return algo.Fabric })
		sizes := conn.NewSizes(conn.Separate(c.model, ranks), transports, 0, nil)
		machine := algo.OnGPUs(ranks, gpu.Describe(&sizes, transports), nil)
		machine.Slots, machine.Adapters = gpu.Slots(&sizes), algo.Adapters{GBps: 50, PerHost: each, RDMA: true}

		var bytes, queues, peers, blocks int
		for host := range c.hosts {
			if c.hosts > 32 && !slices.Contains([]int{0, 1, c.hosts / 2, c.hosts - 1, c.hosts / 3}, host) {
				continue
			}
			rank := host*each + host%each
			router := tune.NewRouter(tune.Policy{Config: config.Default()}, machine, rank)
			var needs []conn.Need
			programs := map[*call.Route]int{}
			for count := 2; count <= 1<<31; count *= 4 {
				sum := call.Call{Shape: call.Shape{Collective: plan.AllReduce, Type: reduce.Float32, Count: count}}
				if err := router.Route(&sum); err != nil || sum.Kernel != call.TwoShot {
					t.Fatalf("%d hosts of %s: %v gets the kernel %v: %v", c.hosts, c.name, sum.Shape, sum.Kernel, err)
				}
				launched := gpu.ForecastOf(&sizes, &sum).Blocks
				if blocks = max(blocks, launched); launched > programs[sum.Route] {
					needs, programs[sum.Route] = slices.AppendSeq(needs, gpu.Needs(&sizes, transports, rank, &sum)), launched
				}
			}
			b, q, p := conn.Footprint(sizes, transports, rank, needs)
			bytes, queues, peers = max(bytes, b+gpu.StateBytes(&sizes)+mem.RegistryBytes(each)), max(queues, q), max(peers, p)
		}
		t.Logf("%4d hosts of 8 %-6s %2d blocks; %d distant peers, %3d queues with slots of %d KiB; %3d MiB",
			c.hosts, c.name, blocks, peers, queues, sizes.NetworkSlotBytes>>10, bytes>>20)
		if blocks != c.blocks || peers > bits.Len(uint(ranks)) || peers == 0 || sizes.NetworkSlotBytes < 128<<10 || bytes > 256<<20 {
			t.Errorf("%d hosts of %s should have %d blocks, few peers, long slots and at most 256 MiB", c.hosts, c.name, c.blocks)
		}
	}
}
