package algo

import (
	"math"
	"testing"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/verify"
	"github.com/shoal/shoal/internal/reduce"
)

func TestEveryPlanHasAnEntry(t *testing.T) {
	for a := range plan.NumAlgorithms {
		for c := range plan.NumCollectives {
			if plan.Applies(c, a) && Of(a) == nil {
				t.Errorf("%v has a plan for %v, but no entry", a, c)
			}
		}
	}
}

// eachPlan visits every entry's plans on a machine, with the work that the entry claims for one byte in each part.
func eachPlan(t *testing.T, m *Machine, root int, visit func(e *Entry, p *plan.Plan, claimed Work)) {
	for e := range All() {
		for c := range plan.Barrier {
			if !e.Supports(c) {
				continue
			}
			p, err := plan.BuildAll(m.Spec(c, e.Plan, root))
			if err != nil {
				t.Fatal(err)
			}
			visit(e, p, e.work(m, call.Shape{Collective: c, Type: reduce.Uint8, Count: 1, Protocol: plan.Simple}))
		}
	}
}

// An entry's claims are written apart from its plans, so the plans check them.
func TestEntriesDescribeTheirPlans(t *testing.T) {
	eachPlan(t, OnGPUs(8, GPUs{}, nil), 0, func(e *Entry, p *plan.Plan, claimed Work) {
		ordered := e.RankOrder || e.Plan == plan.Rail // which is direct on one host
		if report, err := verify.Inspect(p); err != nil || p.Collective.Reduces() && report.RankOrder != ordered {
			t.Errorf("%v of %v: the verifier reports %+v and %v", e.Plan, p.Collective, report, err)
		}
		busiest := 0.0
		for rank := range p.Programs {
			in, out := partsAcross(p, func(r int) bool { return r == rank })
			busiest = max(busiest, in, out)
		}
		if got := claimed[Inside].Bytes; math.Abs(got/busiest-1) > 0.01 {
			t.Errorf("%v of %v: the entry counts %.2f parts, and the plan moves %.2f", e.Plan, p.Collective, got, busiest)
		}
	})
}

func TestEntriesCountWhatCrossesBetweenSockets(t *testing.T) {
	const ranks = 8
	m := OnGPUs(ranks, GPUs{Uses: [NumTransports]bool{PCIe: true}}, &plan.Placement{Rings: [][]int{{0, 1, 2, 3, 4, 5, 6, 7}}})
	// A price does not depend on the root, so it is that of the worst.
	claims, worst := map[string]float64{}, map[string]float64{}
	for root := range ranks {
		eachPlan(t, m, root, func(_ *Entry, p *plan.Plan, claimed Work) {
			name := p.Name + " of " + p.Collective.String()
			in, out := partsAcross(p, func(r int) bool { return r < ranks/2 })
			claims[name], worst[name] = claimed[BetweenGroups].Bytes, max(worst[name], in, out)
		})
	}
	for name, got := range claims {
		if math.Abs(got/worst[name]-1) > 0.01 {
			t.Errorf("%s: the entry counts %.2f parts, and the plan moves %.2f", name, got, worst[name])
		}
	}
}

func TestEntriesKnowHowTheyGrow(t *testing.T) {
	const ranks = 64
	hostOf := make([]int, ranks)
	for rank := range hostOf {
		hostOf[rank] = rank / 2
	}
	eachPlan(t, OnHosts(ranks, hostOf, false), 0, func(e *Entry, p *plan.Plan, _ Work) {
		mostPeers := 0
		for _, program := range p.Programs {
			sent, received := program.Traffic(ranks, nil)
			peers := 0
			for peer := range ranks {
				peers += min(1, sent[peer]+received[peer])
			}
			mostPeers = max(mostPeers, peers)
		}
		if e.AllPairs != (mostPeers == ranks-1) {
			t.Errorf("%v of %v has %d peers, but the entry is %+v", e.Plan, p.Collective, mostPeers, *e)
		}
	})
}

// partsAcross returns the parts that enter a set of ranks, and those that leave it.
func partsAcross(p *plan.Plan, inSet func(rank int) bool) (in, out float64) {
	for rank, program := range p.Programs {
		sent, received := program.Traffic(len(p.Programs), nil)
		for peer := range sent {
			if inSet(rank) && !inSet(peer) {
				in, out = in+float64(received[peer]), out+float64(sent[peer])
			}
		}
	}
	chunks := float64(p.Programs[0].ChunksPerPart)
	return in / chunks, out / chunks
}
