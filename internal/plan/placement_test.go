package plan_test

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/shoal/shoal/internal/plan"
)

func inspectRingsAndTrees(t fataler, spec plan.Spec) {
	for _, spec.Algorithm = range []plan.Algorithm{plan.Ring, plan.Tree} {
		for spec.Collective = range plan.Barrier {
			if plan.Applies(spec.Collective, spec.Algorithm) {
				inspect(t, spec)
			}
		}
	}
}

func TestPlansForAnyPlacement(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var seats [][3]int
		for host := range rapid.IntRange(1, 3).Draw(t, "hosts") {
			fewest := rapid.IntRange(1, 8).Draw(t, "fewest")
			for group, size := range rapid.SliceOfN(rapid.IntRange(fewest, 9), 1, 4).Draw(t, "groups") {
				for range size {
					seats = append(seats, [3]int{host, group, rapid.IntRange(0, 3).Draw(t, "die")})
				}
			}
		}
		p := &plan.Placement{}
		spec := plan.Spec{
			Ranks: len(seats), Placement: p, Root: rapid.IntRange(0, len(seats)-1).Draw(t, "root"), Channels: rapid.IntRange(1, 3).Draw(t, "channels"),
		}
		var ranks []int
		for rank, seat := range rapid.Permutation(seats).Draw(t, "seats") {
			spec.Hosts, p.Groups, p.Dies = append(spec.Hosts, seat[0]), append(p.Groups, seat[1]), append(p.Dies, seat[2])
			ranks = append(ranks, rank)
		}
		p.Rings = rapid.SliceOfN(rapid.Permutation(ranks), 0, 2).Draw(t, "rings")
		if rapid.Bool().Draw(t, "whole groups") {
			p.Dies = nil
		}
		inspectRingsAndTrees(t, spec)
	})
}

func TestCPXTreeAddsUpInDiesAndPackagesFirst(t *testing.T) {
	const ranks, perPackage = 64, 8
	p := &plan.Placement{}
	for rank := range ranks {
		p.Groups, p.Dies = append(p.Groups, rank/perPackage), append(p.Dies, rank%perPackage/2)
	}
	spec := plan.Spec{Algorithm: plan.Tree, Ranks: ranks, Placement: p, Channels: 7}
	inspectRingsAndTrees(t, spec)

	tree := build(t, spec)
	between, leavingDies := map[[2]int]int{}, 0
	for from, program := range tree.Programs {
		sent, _ := program.Traffic(ranks, nil)
		for to, chunks := range sent {
			if p.Groups[from] != p.Groups[to] {
				between[[2]int{p.Groups[from], p.Groups[to]}] += chunks
			} else if p.Dies[from] != p.Dies[to] {
				leavingDies += chunks
			}
		}
	}
	// An eighth of the buffer goes each way to be added, and an eighth as a result.
	buffer := tree.Programs[0].ChunksPerPart
	for ends, chunks := range between {
		if len(between) != 56 || chunks != buffer/4 {
			t.Fatalf("of %d links, that between packages %v carries %d of %d chunks", len(between), ends, chunks, buffer)
		}
	}
	// In each package three dies send a sum and get a result.
	if want := 8 * 3 * 2 * buffer; leavingDies != want {
		t.Errorf("%d chunks pass between dies, want %d", leavingDies, want)
	}
}

func TestRingFollowsTheGivenOrders(t *testing.T) {
	p := &plan.Placement{Rings: [][]int{{0, 2, 1, 3}, {3, 1, 2, 0}}}
	ring := build(t, plan.Spec{Collective: plan.AllGather, Algorithm: plan.Ring, Ranks: 4, Channels: 2, Placement: p})
	if sent, _ := ring.Programs[0].Traffic(4, nil); !slices.Equal(sent, []int{0, 0, 3, 3}) {
		t.Errorf("rank 0 sends %v", sent)
	}
	for _, wrong := range []*plan.Placement{{Rings: [][]int{{0, 1, 1, 3}}}, {Groups: []int{0}}} {
		if _, err := plan.Build(plan.Spec{Algorithm: plan.Ring, Ranks: 4, Placement: wrong}, 0); err == nil {
			t.Errorf("%+v was accepted", wrong)
		}
	}
}
