package test

import (
	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// slice returns the length of one of the slices that a part is cut into: whole packs, then the rest.
func slice(bytes, slices, index int) int {
	stride := ((bytes+slices-1)/slices + 15) &^ 15
	return max(0, min(stride, bytes-index*stride))
}

// directFormula returns what a direct-access algorithm sends from one rank to another.
func (o outcome) directFormula(from, to int) int {
	bytes := o.counts[from][to] * o.Type.Size()
	only := func(condition bool, bytes int) int {
		if condition {
			return bytes
		}
		return 0
	}
	if o.choice.Algorithm == shoal.DDAFlat {
		switch o.Collective {
		case plan.Broadcast, plan.Scatter:
			return only(from == o.Root, bytes)
		case plan.Reduce, plan.Gather:
			return only(to == o.Root, bytes)
		default:
			return bytes
		}
	}
	if o.Collective == plan.Broadcast { // the ranks after the root own one slice each
		owner := from
		if from == o.Root {
			owner = to
		}
		return only(to != o.Root, slice(bytes, o.size-1, (owner-o.Root-1+o.size)%o.size))
	}
	return slice(bytes, o.size, to) + only(o.Collective == plan.AllReduce || to == o.Root, slice(bytes, o.size, from))
}

// totalFormula returns what a ring or a tree sends over all links: each byte crosses ranks-1 of them,
// and does so twice in an all-reduce.
func (o outcome) totalFormula() int {
	elements := o.Count
	switch o.Collective {
	case plan.AllReduce:
		elements *= 2
	case plan.AllGather:
		elements = sum(column(o.counts, 0))
	case plan.ReduceScatter:
		elements = sum(o.counts[0])
	}
	return (o.size - 1) * elements * o.Type.Size()
}

// planned returns what a rank's share of a ring or a tree puts on each of its links.
func (o outcome) planned(t failer, rank int) []int {
	program, err := plan.Build(plan.Spec{
		Collective: o.Collective, Algorithm: plan.Algorithm(o.choice.Algorithm), Ranks: o.size, Root: o.Root,
		Channels: max(2, min(o.mostRings, plan.DistinctRings(o.size))),
	}, rank)
	must(t, err)
	inputParts, outputParts := o.Collective.Parts(o.size)
	sent, _ := program.Traffic(o.size, func(chunk plan.Ref) int {
		owner := chunk.Index / program.ChunksPerPart
		if chunk.Place == plan.Input && inputParts == 1 || chunk.Place == plan.Output && outputParts == 1 {
			owner = rank
		}
		return slice(o.counts[owner][owner]*o.Type.Size(), program.ChunksPerPart, chunk.Index%program.ChunksPerPart)
	})
	return sent
}

// checkTraffic compares the engines' own counts of bytes with the algorithm's formula.
func (o outcome) checkTraffic(t failer) {
	t.Helper()
	direct, total := o.choice.Algorithm == shoal.DDAFlat || o.choice.Algorithm == shoal.DDATree, 0
	for from, row := range o.sent {
		want := make([]int, o.size)
		if !direct {
			want = o.planned(t, from)
		}
		for to, got := range row {
			if direct && to != from {
				want[to] = o.directFormula(from, to)
			}
			if total += int(got); int(got) != want[to] {
				t.Fatalf("%+v as %v: rank %d sent rank %d %d bytes, want %d", o.trial, o.choice, from, to, got, want[to])
			}
		}
	}
	if !direct && total != o.totalFormula() {
		t.Fatalf("%+v as %v: the links carried %d bytes, want %d", o.trial, o.choice, total, o.totalFormula())
	}
}
