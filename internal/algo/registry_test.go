package algo

import (
	"math"
	"slices"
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

// An entry's claims are written apart from its plans, so the plans check them.
func TestEntriesDescribeTheirPlans(t *testing.T) {
	const ranks, partBytes = 8, 1 << 20
	m := OnGPUs(ranks, GPUs{InlineBytes: -1}, nil)
	for e := range All() {
		for c := range plan.Barrier {
			if !e.Supports(c) {
				continue
			}
			p, err := plan.BuildAll(m.Spec(c, e.Plan, 0))
			if err != nil {
				t.Fatal(err)
			}
			if report, err := verify.Inspect(p); err != nil || c.Reduces() && report.RankOrder != e.RankOrder {
				t.Errorf("%v of %v: the verifier reports %+v and %v", e.Plan, c, report, err)
			}
			work := e.work(m, call.Shape{Collective: c, Type: reduce.Uint8, Count: partBytes, Protocol: plan.Simple})
			if got, want := work[Inside].Bytes, busiestRank(p)*partBytes; math.Abs(got/want-1) > 0.01 {
				t.Errorf("%v of %v: the entry counts %.0f bytes, and the plan moves %.0f", e.Plan, c, got, want)
			}
		}
	}
}

// busiestRank returns the most parts that a rank sends or receives.
func busiestRank(p *plan.Plan) float64 {
	var totals []int
	for _, program := range p.Programs {
		sent, received := program.Traffic(len(p.Programs), nil)
		out, in := 0, 0
		for peer := range sent {
			out, in = out+sent[peer], in+received[peer]
		}
		totals = append(totals, out, in)
	}
	return float64(slices.Max(totals)) / float64(p.Programs[0].Slices)
}
