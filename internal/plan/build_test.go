package plan_test

import (
	"fmt"
	"math/bits"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/verify"
)

type fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

func build(t fataler, spec plan.Spec) *plan.Plan {
	t.Helper()
	p, err := plan.BuildAll(spec)
	if err != nil {
		t.Fatalf("%+v: %v", spec, err)
	}
	return p
}

func inspect(t fataler, spec plan.Spec) (*plan.Plan, verify.Report) {
	t.Helper()
	p := build(t, spec)
	report, err := verify.Inspect(p)
	if err != nil {
		t.Fatalf("%+v: %v", spec, err)
	}
	return p, report
}

// variants returns the roots and channel counts to try: all that differ for few ranks, then a sample.
func variants(c plan.Collective, a plan.Algorithm, ranks int) []plan.Spec {
	roots, channels := []int{0}, []int{1}
	if c.Rooted() {
		roots = slices.Compact([]int{0, ranks / 3, ranks - 1})
	}
	if a == plan.Ring {
		channels = append(channels, 2+ranks%2)
		if ranks <= 16 {
			channels = append(channels, plan.DistinctRings(ranks)+1)
		}
	}
	var specs []plan.Spec
	for _, root := range roots {
		for _, count := range channels {
			specs = append(specs, plan.Spec{Collective: c, Algorithm: a, Ranks: ranks, Root: root, Channels: count})
		}
	}
	return specs
}

func TestEveryBuiltInPlanIsRight(t *testing.T) {
	for a := range plan.NumAlgorithms {
		for c := range plan.Barrier {
			if !plan.Applies(c, a) {
				continue
			}
			t.Run(fmt.Sprintf("%s/%s", a, c), func(t *testing.T) {
				t.Parallel()
				ordered := algo.Of(a).RankOrder || a == plan.Rail // which is direct on one host
				for ranks := 1; ranks <= 64; ranks++ {
					for _, spec := range variants(c, a, ranks) {
						_, report := inspect(t, spec)
						if want := ordered || !c.Reduces(); ranks > 3 && report.RankOrder != want || want && !report.RankOrder {
							t.Fatalf("%+v: RankOrder is %v", spec, report.RankOrder)
						}
					}
				}
			})
		}
	}
}

func TestPlansBetweenHosts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var hosts []int
		sizes := rapid.SliceOfN(rapid.IntRange(1, 8), 2, 9).Draw(t, "sizes")
		for host, size := range sizes {
			hosts = append(hosts, slices.Repeat([]int{100 - host}, size)...)
		}
		spec := plan.Spec{
			Ranks:    len(hosts),
			Hosts:    rapid.Permutation(hosts).Draw(t, "hosts"),
			Root:     rapid.IntRange(0, len(hosts)-1).Draw(t, "root"),
			Channels: rapid.IntRange(1, 3).Draw(t, "channels"),
		}
		for _, spec.Algorithm = range []plan.Algorithm{plan.Ring, plan.Tree, plan.PAT, plan.Rail} {
			for spec.Collective = range plan.Barrier {
				if plan.Applies(spec.Collective, spec.Algorithm) {
					if p, _ := inspect(t, spec); spec.Algorithm != plan.Rail {
						checkRemoteTraffic(t, spec, p, len(sizes))
					}
				}
			}
		}
	})
}

// checkRemoteTraffic checks that no more crosses between hosts than must, over few connections.
func checkRemoteTraffic(t fataler, spec plan.Spec, p *plan.Plan, hosts int) {
	sentBy, total := map[int]int{}, 0
	for rank, program := range p.Programs {
		sent, received := program.Traffic(spec.Ranks, nil)
		peers := 0
		for peer, host := range spec.Hosts {
			if host != spec.Hosts[rank] && sent[peer]+received[peer] > 0 {
				peers++
				sentBy[spec.Hosts[rank]] += sent[peer]
				total += sent[peer]
			}
		}
		if peers > 6 && (spec.Algorithm != plan.PAT || peers > 2*bits.Len(uint(hosts-1))) {
			t.Fatalf("%+v: rank %d has %d remote peers", spec, rank, peers)
		}
	}
	input, output := spec.Collective.Parts(spec.Ranks)
	want := (hosts - 1) * max(input, output) * p.Programs[0].ChunksPerPart
	if spec.Collective == plan.AllReduce {
		want *= 2
	}
	if total != want {
		t.Fatalf("%+v: %d chunks cross between hosts, want %d", spec, total, want)
	}
	for host, sent := range sentBy {
		if spec.Collective == plan.AllReduce && spec.Algorithm == plan.Ring && sent*hosts != want {
			t.Fatalf("%+v: host %d sends %d of the %d chunks", spec, host, sent, want)
		}
	}
}

func TestBusiestRankSendsWhatTheFormulaSays(t *testing.T) {
	const ranks, partBytes = 8, 8 * 7 * 2
	for _, test := range []struct {
		collective plan.Collective
		algorithm  plan.Algorithm
		want       int
	}{
		{plan.AllReduce, plan.DDAFlat, (ranks - 1) * partBytes},
		{plan.AllReduce, plan.DDATree, 2 * (ranks - 1) * partBytes / ranks},
		{plan.AllReduce, plan.Ring, 2 * (ranks - 1) * partBytes / ranks},
		{plan.AllReduce, plan.Tree, 2 * partBytes},
		{plan.AllGather, plan.Ring, (ranks - 1) * partBytes},
		{plan.ReduceScatter, plan.Ring, (ranks - 1) * partBytes},
		{plan.AllToAll, plan.DDAFlat, (ranks - 1) * partBytes},
		{plan.Broadcast, plan.DDATree, partBytes},
		{plan.Broadcast, plan.Ring, partBytes},
		{plan.Broadcast, plan.Tree, partBytes},
		{plan.Reduce, plan.DDATree, partBytes},
		{plan.Reduce, plan.Tree, partBytes},
	} {
		p := build(t, plan.Spec{Collective: test.collective, Algorithm: test.algorithm, Ranks: ranks, Channels: 2})
		most := 0
		for _, program := range p.Programs {
			sent, _ := program.Traffic(ranks, func(plan.Ref) int { return partBytes / program.ChunksPerPart })
			total := 0
			for _, bytes := range sent {
				total += bytes
			}
			most = max(most, total)
		}
		if most != test.want {
			t.Errorf("%s %s: the busiest rank sends %d bytes, want %d", test.algorithm, test.collective, most, test.want)
		}
	}
}

func TestRingChannelsShareNoLink(t *testing.T) {
	for ranks := 2; ranks <= 33; ranks++ {
		spec := plan.Spec{Collective: plan.AllGather, Algorithm: plan.Ring, Ranks: ranks, Channels: plan.DistinctRings(ranks)}
		for rank, program := range build(t, spec).Programs {
			if sent, _ := program.Traffic(ranks, nil); slices.Max(sent) != ranks-1 {
				t.Fatalf("%d ranks: rank %d sends %v chunks to its peers", ranks, rank, sent)
			}
		}
	}
}

func TestTreeIsShallow(t *testing.T) {
	const ranks = 1000
	for rank, program := range build(t, plan.Spec{Algorithm: plan.Tree, Ranks: ranks}).Programs {
		for _, channel := range program.Channels {
			if len(channel) > 2 || channel.MaxLag() >= 2*bits.Len(ranks) {
				t.Fatalf("rank %d has %d steps and a lag of %d", rank, len(channel), channel.MaxLag())
			}
		}
	}
}

func TestBarrierRunsAnAllReduce(t *testing.T) {
	if p, _ := inspect(t, plan.Spec{Collective: plan.Barrier, Algorithm: plan.Tree, Ranks: 5}); p.Collective != plan.AllReduce {
		t.Errorf("got a plan for %s", p.Collective)
	}
}

func TestBuildSaysWhatToChange(t *testing.T) {
	for want, spec := range map[string]plan.Spec{
		"use dda-flat":         {Collective: plan.AllToAll, Algorithm: plan.Ring, Ranks: 4},
		"send has no plan":     {Collective: plan.Send, Algorithm: plan.DDAFlat, Ranks: 4},
		"use 1 or more":        {Algorithm: plan.Ring},
		"root 4 does not":      {Collective: plan.Reduce, Algorithm: plan.Ring, Ranks: 4, Root: 4},
		"use 1 to 64":          {Algorithm: plan.Ring, Ranks: 4, Channels: 65},
		"one for each of the ": {Algorithm: plan.Ring, Ranks: 4, Hosts: []int{0, 1}},
		"rank 3 does not":      {Algorithm: plan.Ring, Ranks: 3},
	} {
		if _, err := plan.Build(spec, 3); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", spec, err, want)
		}
	}
}
