package verify

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/plan"
)

func in(i int) plan.Ref      { return plan.Ref{Place: plan.Input, Index: i} }
func out(i int) plan.Ref     { return plan.Ref{Place: plan.Output, Index: i} }
func scratch(i int) plan.Ref { return plan.Ref{Place: plan.Scratch, Index: i} }
func wire(i int) plan.Ref    { return plan.Ref{Place: plan.Wire, Index: i} }

func copyMove(from plan.Ref, to ...plan.Ref) plan.Move {
	return plan.Move{From: []plan.Ref{from}, To: to}
}

func stepOf(moves ...plan.Move) plan.Step { return plan.Step{Moves: moves} }

func channelAt(p *plan.Plan, rank int) *plan.Channel { return &p.Programs[rank].Channels[0] }

func stepAt(p *plan.Plan, rank, step int) *plan.Step { return &(*channelAt(p, rank))[step] }

func moveAt(p *plan.Plan, rank, step int) *plan.Move { return &stepAt(p, rank, step).Moves[0] }

func giveScratch(p *plan.Plan) {
	for _, program := range p.Programs {
		program.Scratch = 1
	}
}

func spec(c plan.Collective, a plan.Algorithm, ranks int) plan.Spec {
	return plan.Spec{Collective: c, Algorithm: a, Ranks: ranks}
}

var (
	flat      = spec(plan.AllReduce, plan.DDAFlat, 3)
	twoShot   = spec(plan.AllReduce, plan.DDATree, 3)
	ring      = spec(plan.AllReduce, plan.Ring, 4)
	twoRings  = plan.Spec{Collective: plan.AllReduce, Algorithm: plan.Ring, Ranks: 4, Channels: 2}
	allToAll  = spec(plan.AllToAll, plan.DDAFlat, 2)
	allGather = spec(plan.AllGather, plan.DDAFlat, 3)
	broadcast = spec(plan.Broadcast, plan.DDAFlat, 2)
)

type plantedFault struct {
	says  string
	spec  plan.Spec
	at    Location
	plant func(p *plan.Plan)
}

var plantedFaults = map[Kind][]plantedFault{
	Malformed: {
		{"needs a program", flat, onRank(Nowhere), func(p *plan.Plan) { p.Programs[1] = nil }},
		{"same as rank 0's", flat, onRank(2), func(p *plan.Plan) { p.Programs[2].ChunksPerPart++ }},
		{"negative", flat, Location{1, 0, 0}, func(p *plan.Plan) { stepAt(p, 1, 0).Lag = -1 }},
		{"a source and a target", flat, Location{1, 0, 1}, func(p *plan.Plan) { moveAt(p, 1, 1).To = nil }},
		{"only one output", flat, Location{1, 0, 1}, func(p *plan.Plan) { moveAt(p, 1, 1).To[0] = in(0) }},
		{"out[1] does not exist", flat, Location{2, 0, 1}, func(p *plan.Plan) { moveAt(p, 2, 1).To[0] = out(1) }},
		{"in[0] does not exist", broadcast, Location{1, 0, 0}, func(p *plan.Plan) { moveAt(p, 1, 0).From[0] = in(0) }},
		{"no link to itself", flat, Location{1, 0, 0}, func(p *plan.Plan) { moveAt(p, 1, 0).To[0] = wire(1) }},
		{"twice in one direction", flat, Location{0, 0, 0}, func(p *plan.Plan) { moveAt(p, 0, 0).To[1] = wire(1) }},
		{"no length", ring, Location{1, 0, 4}, func(p *plan.Plan) { moveAt(p, 1, 4).To = []plan.Ref{wire(2)} }},
		{"lane with lags", flat, Location{0, 0, 1}, func(p *plan.Plan) {
			giveScratch(p)
			moveAt(p, 0, 1).To[0] = scratch(0)
		}},
	},
	Deadlock: {
		{"sends only 0", flat, Location{2, 0, 1}, func(p *plan.Plan) { moveAt(p, 1, 0).To = []plan.Ref{wire(0)} }},
		{"receives only 0", flat, Location{2, 0, 0}, func(p *plan.Plan) {
			moveAt(p, 0, 1).From = moveAt(p, 0, 1).From[:2]
		}},
		{"waits for rank 1, lane 0, step 1", allToAll, Location{0, 0, 0}, func(p *plan.Plan) {
			for rank := range p.Programs {
				stepAt(p, rank, 1).Lag = 0
				slices.Reverse(*channelAt(p, rank))
			}
		}},
		{"later pass", broadcast, Location{1, 0, 0}, func(p *plan.Plan) { stepAt(p, 0, 0).Lag = 1 }},
		{"too few", flat, Location{0, 0, 0}, func(p *plan.Plan) { stepAt(p, 1, 1).Lag = plan.Depth + 1 }},
		// One slice gets through, but with more, both ranks fill their links before they receive.
		{"waits for rank 1, lane 0, step 1", allToAll, Location{0, 0, 0}, func(p *plan.Plan) {
			stepAt(p, 0, 1).Lag, stepAt(p, 1, 1).Lag = plan.Depth, plan.Depth
		}},
		{"waits for rank 1, lane 0, step 5", allToAll, Location{0, 0, plan.Depth}, func(p *plan.Plan) {
			for rank := range p.Programs {
				send, receive := *stepAt(p, rank, 0), stepOf(stepAt(p, rank, 1).Moves...)
				*channelAt(p, rank) = append(slices.Repeat(plan.Channel{send}, plan.Depth+1),
					slices.Repeat(plan.Channel{receive}, plan.Depth+1)...)
			}
		}},
	},
	Race: {
		{"with lane 0, step 6", twoRings, Location{0, 1, 6}, func(p *plan.Plan) {
			p.Programs[0].Channels[1][6].Moves[0].To = moveAt(p, 0, 6).To
		}},
		{"moves 0 and 1 share out[2]", allGather, Location{1, 0, 1}, func(p *plan.Plan) {
			stepAt(p, 1, 1).Moves[1].To[0] = out(2)
		}},
		{"in place is in[1]", allToAll, Location{0, 0, 0}, func(p *plan.Plan) {
			*channelAt(p, 0) = plan.Channel{stepOf(append(stepAt(p, 0, 0).Moves, stepAt(p, 0, 1).Moves...)...)}
		}},
	},
	WrongResult: {
		{"rank 1 to chunk 0 twice", flat, Location{1, 0, 1}, func(p *plan.Plan) {
			moveAt(p, 1, 1).From = append(moveAt(p, 1, 1).From, in(0))
		}},
		{"only 2 of 3", flat, Location{2, 0, 1}, func(p *plan.Plan) { moveAt(p, 2, 1).From = moveAt(p, 2, 1).From[:2] }},
		{"lacks the contribution of rank 2", flat, Location{2, 0, 1}, func(p *plan.Plan) {
			*moveAt(p, 2, 1) = plan.Move{From: moveAt(p, 2, 1).From[:2], To: []plan.Ref{out(0)}}
		}},
		{"adds input chunk 1 to input chunk 2", twoShot, Location{1, 0, 1}, func(p *plan.Plan) {
			moveAt(p, 0, 0).From[0] = in(2)
		}},
		{"must get input chunk 0 of rank 2", allGather, Location{1, 0, 1}, func(p *plan.Plan) {
			moves := stepAt(p, 1, 1).Moves
			moves[0].To, moves[1].To = moves[1].To, moves[0].To
			slices.Reverse(moves)
		}},
		{"never written", broadcast, onRank(0), func(p *plan.Plan) { moveAt(p, 0, 0).To = []plan.Ref{wire(1)} }},
		{"only copies", broadcast, Location{1, 0, 0}, func(p *plan.Plan) { moveAt(p, 1, 0).Final = true }},
		{"would not be divided", flat, Location{1, 0, 1}, func(p *plan.Plan) { moveAt(p, 1, 1).Final = false }},
		{"divided twice", twoShot, Location{2, 0, 2}, func(p *plan.Plan) { moveAt(p, 2, 2).Final = true }},
		{"another order", flat, Location{2, 0, 1}, func(p *plan.Plan) { slices.Reverse(moveAt(p, 2, 1).From) }},
		{"pieces would be mixed up", twoShot, Location{1, 0, 2}, func(p *plan.Plan) { stepAt(p, 1, 2).Lag = 1 }},
		{"reads out[0] before", flat, Location{0, 0, 1}, func(p *plan.Plan) { moveAt(p, 0, 1).From[0] = out(0) }},
		// The scratch would still hold the previous slice.
		{"reads scratch[0] before", broadcast, Location{1, 0, 0}, func(p *plan.Plan) {
			giveScratch(p)
			p.EqualChunks = true
			*channelAt(p, 1) = plan.Channel{stepOf(copyMove(scratch(0), out(0))), stepOf(copyMove(wire(0), scratch(0)))}
		}},
		{"in place, step 0 has already overwritten in[1]", allToAll, Location{0, 0, 1}, func(p *plan.Plan) {
			stepAt(p, 0, 1).Lag = 0
			slices.Reverse(*channelAt(p, 0))
		}},
		// With per-rank counts, another rank's part may be too short to hold this one.
		{"output chunk 0 gets input chunk 0 of rank 1", allGather, Location{1, 0, 0}, func(p *plan.Plan) {
			*channelAt(p, 1) = slices.Insert(*channelAt(p, 1), 0, stepOf(copyMove(in(0), out(0))))
		}},
	},
}

func TestPlantedFaultsAreFound(t *testing.T) {
	for kind, faults := range plantedFaults {
		for _, fault := range faults {
			t.Run(string(kind)+"/"+fault.says, func(t *testing.T) {
				p, err := plan.BuildAll(fault.spec)
				if err != nil {
					t.Fatal(err)
				}
				fault.plant(p)
				got, ok := errors.AsType[*Error](Plan(p))
				if !ok || got.Kind != kind || got.Location != fault.at || !strings.Contains(got.Error(), fault.says) {
					t.Errorf("got %v, want it at %v", got, fault.at)
				}
			})
		}
	}
}

func TestLagMayNearlyFillALink(t *testing.T) {
	p, err := plan.BuildAll(flat)
	if err != nil {
		t.Fatal(err)
	}
	for rank := range p.Programs {
		stepAt(p, rank, 1).Lag = plan.Depth - 1
	}
	if err := Plan(p); err != nil {
		t.Error(err)
	}
}
