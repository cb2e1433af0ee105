package tune

import (
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/plan"
)

func gpus(blocks int, pair, egress, roundTrip float64, uses ...algo.Transport) algo.GPUs {
	g := algo.GPUs{Blocks: blocks, InlineBytes: blocks * 4096, PairGBps: pair, EgressGBps: egress, RoundTrip: roundTrip}
	for _, transport := range uses {
		g.Uses[transport] = true
	}
	return g
}

func oneHost(ranks int) *algo.Machine { return algo.OnHosts(ranks, nil, false) }

func sharedH200(ranks, blocks int) *algo.Machine {
	return algo.OnGPUs(ranks, gpus(blocks, 1500, 1500, 1, algo.Fabric), nil)
}

func overNVLink(ranks int) *algo.Machine {
	return algo.OnGPUs(ranks, gpus(32, 370, 370, 4, algo.Fabric), nil)
}

func overXGMI(ranks int) *algo.Machine {
	return algo.OnGPUs(ranks, cdna(80, 48, 128<<10), nil)
}

func cdna(blocks int, pair float64, inlineBytes int) algo.GPUs {
	g := gpus(blocks, pair, 7*pair, algo.XGMIRoundTrip, algo.Fabric)
	g.CDNA, g.InlineBytes = true, inlineBytes
	return g
}

func overPCIe(ranks int) *algo.Machine { return algo.OnGPUs(ranks, gpus(8, 25, 25, 4, algo.PCIe), nil) }

func overSharedHost(ranks int) *algo.Machine {
	return algo.OnGPUs(ranks, gpus(8, 25, 25, 4, algo.SharedHost), nil)
}

func twoSockets(ranks int) *algo.Machine {
	ring := make([]int, ranks)
	for rank := range ring {
		ring[rank] = rank
	}
	return algo.OnGPUs(ranks, gpus(8, 25, 25, 4, algo.PCIe, algo.SharedHost), &plan.Placement{Rings: [][]int{ring}})
}

// withDistantPeer adds a rank that only the network reaches.
func withDistantPeer(m *algo.Machine) *algo.Machine {
	g := *m.GPUs
	g.Uses[algo.Network], g.Domains = true, append(make([]int, m.Ranks), 1)
	return algo.OnGPUs(m.Ranks+1, g, nil)
}

func inCPX() *algo.Machine {
	p := &plan.Placement{GBps: 48}
	for rank := range 64 {
		p.Groups, p.Dies = append(p.Groups, rank/8), append(p.Dies, rank%8/2)
	}
	return algo.OnGPUs(64, cdna(16, 48, -1), p)
}
