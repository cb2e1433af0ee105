package conn

import (
	"slices"
	"testing"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
)

var (
	h100   = driver.Info{Target: "sm_90", Processors: 132, Threads: 512}
	b200   = driver.Info{Target: "sm_100", Processors: 148, Threads: 512}
	l40    = driver.Info{Target: "sm_89", Processors: 142, Threads: 512}
	mi300x = driver.Info{Vendor: driver.AMD, Target: "gfx942:sramecc+:xnack-", Processors: 304, Threads: 512}
	mi355x = driver.Info{Vendor: driver.AMD, Target: "gfx950", Processors: 256, Threads: 512}
	cpx    = driver.Info{Vendor: driver.AMD, Target: "gfx942", Processors: 38, Threads: 512}
)

func separate(model driver.Info, count int) (devices []*driver.Info) {
	for i := range count {
		model.UUID[0], model.UUID[1] = byte(i), byte(i>>8)
		devices = append(devices, new(model))
	}
	return devices
}

// inGroups joins the ranks of each group by one transport, and the groups by another.
func inGroups(ranks, group int, inside, between algo.Transport) Transports {
	return NewTransports(make([]int, ranks), func(a, b int) algo.Transport {
		if a/group == b/group {
			return inside
		}
		return between
	})
}

func everywhere(ranks int, transport algo.Transport) Transports {
	return inGroups(ranks, ranks, transport, transport)
}

// held returns the memory of a rank that has used every queue.
func held(s *Sizes, row []algo.Transport) int {
	const engine = 3 << 20 // programs, twice, and tables
	bytes := engine + s.collectiveBytes(s.Ranks-1) + s.Ranks*newFlags(s, 0).stride
	for _, transport := range row[1:] {
		bytes += s.transferBytes(transport)
	}
	return bytes
}

func TestQueuesHoldARoundTripOfTheirLink(t *testing.T) {
	for name, c := range map[string]struct {
		model      driver.Info
		transports Transports
		// The rates are the makers' figures for one direction, to one peer and to all.
		pairGBps, egressGBps int
		blocks               int
	}{
		"8 H100":              {h100, everywhere(8, algo.Fabric), 450, 450, 32},
		"8 B200":              {b200, everywhere(8, algo.Fabric), 900, 900, 64},
		"8 MI300X":            {mi300x, everywhere(8, algo.Fabric), 64, 448, 80},
		"8 MI355X":            {mi355x, everywhere(8, algo.Fabric), 77, 538, 104},
		"64 CPX partitions":   {cpx, everywhere(64, algo.Fabric), 64, 448, 16},
		"two PCIe sockets":    {l40, inGroups(8, 4, algo.PCIe, algo.SharedHost), 64, 64, 8},
		"4 cards without P2P": {l40, everywhere(4, algo.SharedHost), 64, 64, 8},
	} {
		const roundTripNanoseconds = 4000
		ranks := len(c.transports.rows)
		s := NewSizes(separate(c.model, ranks), c.transports, 0, nil)
		// The two-shot kernel has only some of its slots in flight, but to all peers at once.
		collective, twoShot := s.Blocks*plan.Depth*s.SlotBytes, (ranks-1)*s.Blocks*kernels.ResultSlots*min(s.SlotBytes, 32<<10)
		transfer, bytes := s.Transfers[c.transports.rows[0][ranks-1]].bytes(), held(&s, c.transports.rows[0])
		t.Logf("%-20s %3d blocks; KiB in flight to a peer: %5d, and %5d for sends; %3d MiB in all", name, s.Blocks, collective>>10, transfer>>10, bytes>>20)
		if min(collective, transfer) < c.pairGBps*roundTripNanoseconds || twoShot < c.egressGBps*roundTripNanoseconds {
			t.Errorf("%s: %d, %d and %d bytes in flight do not fill the links", name, collective, transfer, twoShot)
		}
		if s.Blocks != c.blocks || bytes > 160<<20 {
			t.Errorf("%s: %d blocks and %d bytes, want %d and at most 160 MiB", name, s.Blocks, bytes, c.blocks)
		}
	}
}

func TestSharingAGPUChangesOnlyTheBlocks(t *testing.T) {
	for ranks := 2; ranks <= maxRanksPerDevice; ranks++ {
		devices, fabric := slices.Repeat([]*driver.Info{&h100}, ranks), everywhere(ranks, algo.Fabric)
		shared, apart := NewSizes(devices, fabric, 0, nil), NewSizes(separate(h100, ranks), fabric, 0, nil)
		if shared.SlotBytes != apart.SlotBytes || shared.Transfers[algo.Fabric] != (Queue{min(16, shared.Blocks), apart.Transfers[algo.Fabric].SlotBytes}) {
			t.Errorf("%d ranks get %+v on one GPU, and %+v on their own", ranks, shared, apart)
		}
		if shared.Blocks != shared.BlockLimit || (ranks-1)*shared.Blocks > 66 || shared.Blocks < 9 {
			t.Errorf("%d ranks that wait hold more than half of the GPU, or too little: %+v", ranks, shared)
		}
		if asked := NewSizes(devices, fabric, 128/ranks, nil); asked.Blocks != 128/ranks || asked.BlockLimit > shared.BlockLimit {
			t.Errorf("%d ranks that ask for %d blocks get %+v", ranks, 128/ranks, asked)
		}
	}
}

func TestASettingRaisesTheBlocks(t *testing.T) {
	if s := NewSizes(separate(h100, 8), everywhere(8, algo.Fabric), 96, nil); s.Blocks != 96 || held(&s, make([]algo.Transport, 8)) > 160<<20 {
		t.Errorf("asking for 96 blocks gave %+v", s)
	}
}

func TestADistantPeerLeavesTheOthersTheirSizes(t *testing.T) {
	near := NewSizes(separate(h100, 8), everywhere(8, algo.Fabric), 0, nil)
	for _, transport := range []algo.Transport{algo.SharedHost, algo.Network} {
		s := NewSizes(separate(h100, 8), inGroups(8, 7, algo.Fabric, transport), 0, nil)
		if s.Blocks != near.Blocks || s.SlotBytes != near.SlotBytes || s.Transfers[algo.Fabric] != near.Transfers[algo.Fabric] {
			t.Errorf("with one peer over %s the sizes are %+v, and without it %+v", transportNames[transport], s, near)
		}
	}
}

func TestADemotionAddsNoBlocks(t *testing.T) {
	devices := separate(cpx, 64)
	reported := NewSizes(devices, everywhere(64, algo.Fabric), 0, nil)
	f := newFlags(&reported, 64)
	s := f.sizesFor(devices, inGroups(64, 8, algo.Fabric, algo.Network), 0, nil)
	if s.Blocks > reported.Blocks || s.TransferBlocks > reported.TransferBlocks {
		t.Errorf("the flags were laid out for %+v, and the sizes are now %+v", reported, s)
	}
}

func TestDomainsHoldNoPairAcrossTheNetwork(t *testing.T) {
	chain := everywhere(3, algo.PCIe)
	chain.rows[0][2], chain.rows[2][0] = algo.Network, algo.Network
	if got := chain.Domains(); !slices.Equal(got, []int{0, 0, 1}) {
		t.Errorf("the domains of a chain are %v", got)
	}
	if got := inGroups(4, 2, algo.Fabric, algo.SharedHost).Domains(); got != nil {
		t.Errorf("one host has the domains %v", got)
	}
}
