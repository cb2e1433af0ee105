package tune

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

func TestFittedChoicesStay(t *testing.T) {
	machines := map[string]*algo.Machine{
		"2 ranks on one H200": sharedH200(2, 64), "4 ranks on one H200": sharedH200(4, 22), "8 ranks on one H200": sharedH200(8, 9),
		"2 ranks on a host": oneHost(2), "4 ranks on a host": oneHost(4), "8 ranks on a host": oneHost(8),
		"64 ranks on a host": oneHost(64), "8 ranks on a crowded host": algo.OnHosts(8, nil, true),
		"2 hosts of 1": onHosts(2, 1), "4 hosts of 1": onHosts(4, 1), "2 hosts of 2": onHosts(2, 2), "2 hosts of 8": onHosts(2, 8),
		"32 hosts of 8": onHosts(32, 8), "256 hosts of 1": onHosts(256, 1), "64 CPX partitions": inCPX(),
	}
	checkChoices(t, "testdata/choices.txt", machines)
}

// These choices follow from the links' planning figures. None has been measured.
func TestChoicesOnSeparateGPUs(t *testing.T) {
	checkChoices(t, "testdata/separate.txt", map[string]*algo.Machine{
		"2 H100": overNVLink(2), "8 H100": overNVLink(8), "8 MI300X": overXGMI(8), "4 cards with P2P": overPCIe(4),
		"4 cards without P2P": overSharedHost(4), "8 cards on two sockets": twoSockets(8),
		"8 H100 and a distant peer": withDistantPeer(overNVLink(8)),
	})
}

// Each line of a table has a machine, a collective, and the bytes of a part from which each choice holds.
func checkChoices(t *testing.T, path string, machines map[string]*algo.Machine) {
	table, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(table)) {
		subject, want, _ := strings.Cut(strings.TrimSpace(line), ":")
		machine, collective, _ := strings.Cut(subject, ", ")
		c, err := plan.ParseCollective(collective)
		if err != nil {
			t.Fatal(err)
		}
		if got := choicesBySize(t, machines[machine], c); got != want {
			t.Errorf("%s:\n got%s\nwant%s", subject, got, want)
		}
	}
}

func choicesBySize(t *testing.T, machine *algo.Machine, c plan.Collective) string {
	sizes := []int{0}
	for bytes := 16; bytes <= 1<<30 && c != plan.Barrier; bytes *= 2 {
		sizes = append(sizes, bytes, bytes/2*3)
	}
	var choices strings.Builder
	last := ""
	for _, bytes := range sizes {
		if choice := choose(t, machine, call.Shape{Collective: c, Type: reduce.Uint8, Count: bytes}); choice != last {
			fmt.Fprintf(&choices, " %d %s", bytes, choice)
			last = choice
		}
	}
	return choices.String()
}

func TestKernelsFollowTheTransports(t *testing.T) {
	limited := func(change func(*algo.GPUs)) *algo.Machine {
		g := *overNVLink(4).GPUs
		change(&g)
		return algo.OnGPUs(4, g, nil)
	}
	streamWaits := limited(func(g *algo.GPUs) { g.StreamWaits = true })
	hostPeers := limited(func(g *algo.GPUs) { g.HostPeers = true })
	network := limited(func(g *algo.GPUs) { g.Uses[algo.Network], g.Domains = true, []int{0, 0, 1, 1} })
	noInline := limited(func(g *algo.GPUs) { g.InlineBytes = -1 })
	const small, large = 8 << 10, 25 << 20
	of := func(c plan.Collective, bytes int) call.Shape { return call.Shape{Collective: c, Count: bytes} }
	for i, c := range []struct {
		machine *algo.Machine
		request call.Shape
		want    string
	}{
		{overSharedHost(4), of(plan.AllReduce, small), "dda-flat/ll inline-one-shot"},
		{overSharedHost(4), of(plan.AllReduce, 64<<10), "dda-tree/ll inline-two-shot"},
		{overSharedHost(4), of(plan.AllReduce, large), "dda-tree/simple two-shot"},
		{overSharedHost(2), of(plan.AllReduce, large), "dda-tree/simple two-shot"},
		{overSharedHost(4), of(plan.AllGather, large), "dda-flat/simple exchange"},
		{overPCIe(4), of(plan.Barrier, 0), "dda-flat/ll inline-one-shot"},
		{overPCIe(4), of(plan.AllToAll, small), "dda-flat/ll inline-exchange"},
		{overPCIe(4), of(plan.AllReduce, large), "dda-tree/simple interpreter"},
		{twoSockets(8), of(plan.AllReduce, large), "dda-tree/simple interpreter"},
		{twoSockets(8), of(plan.AllGather, 1<<10), "dda-flat/ll inline-exchange"},
		{twoSockets(8), of(plan.AllGather, large), "ring/simple interpreter"},
		{twoSockets(8), of(plan.ReduceScatter, large), "ring/simple interpreter"},
		{twoSockets(8), of(plan.Broadcast, large), "ring/simple interpreter"},
		{overNVLink(2), of(plan.AllReduce, large), "dda-tree/simple two-shot"},
		{overNVLink(2), of(plan.Broadcast, large), "dda-flat/simple exchange"},
		{overNVLink(8), of(plan.AllReduce, large), "dda-tree/simple two-shot"},
		{overNVLink(8), of(plan.Broadcast, large), "dda-tree/simple exchange"},
		{overNVLink(8), of(plan.Gather, large), "dda-flat/simple exchange"},
		{overXGMI(8), of(plan.AllReduce, small), "dda-flat/ll inline-one-shot"},
		{overXGMI(8), of(plan.AllGather, large), "dda-flat/simple exchange"},
		{overNVLink(1), of(plan.AllReduce, large), "dda-flat/ll interpreter"},
		{inCPX(), of(plan.AllReduce, 128<<20), "tree/simple interpreter"},
		{noInline, of(plan.Barrier, 0), "dda-flat/ll interpreter"},
		{streamWaits, call.Shape{Count: small, Protocol: plan.LL}, "dda-flat/simple interpreter"},
		{hostPeers, of(plan.AllReduce, large), "dda-tree/simple interpreter"},
		{network, call.Shape{Count: large, Algorithm: plan.DDATree, Protocol: plan.LL}, "dda-tree/simple interpreter"},
		{overNVLink(4), call.Shape{Count: large, Form: call.PreMultiplied}, "dda-tree/simple interpreter"},
		{overNVLink(4), call.Shape{Form: call.AsFP8, Algorithm: plan.DDATree, Protocol: plan.Simple}, "dda-tree/simple quantised"},
		{network, call.Shape{Collective: plan.Send, Algorithm: plan.DDAFlat, Protocol: plan.Simple}, "dda-flat/simple point-to-point"},
	} {
		routed := call.Call{Shape: c.request}
		routed.Type = reduce.Uint8
		err := NewRouter(Policy{Config: config.Default()}, c.machine, 0).Route(&routed)
		if got := fmt.Sprintf("%v/%v %v", routed.Algorithm, routed.Protocol, routed.Kernel); err != nil || got != c.want {
			t.Errorf("case %d, %v: got %s and %v, want %s", i, c.request, got, err, c.want)
		}
	}
}

func TestDeterministicSumsInCPXKeepRankOrder(t *testing.T) {
	s := Selector{Policy{Config: config.Default()}, inCPX()}
	s.Config.Deterministic = true
	if choice, err := s.Choose(&call.Shape{Type: reduce.Float32, Count: 32 << 20}); err != nil || choice.Algorithm != plan.DDATree {
		t.Errorf("got %v and %v", choice.Algorithm, err)
	}
}

func TestChoosingAllocatesNothing(t *testing.T) {
	for _, machine := range []*algo.Machine{onHosts(256, 1), inCPX(), overNVLink(8)} {
		s := Selector{Policy{Config: config.Default()}, machine}
		if allocations := testing.AllocsPerRun(10, func() { _, _ = s.Choose(&call.Shape{Count: 1 << 20}) }); allocations > 0 {
			t.Errorf("%d ranks: %v allocations", machine.Ranks, allocations)
		}
	}
}
