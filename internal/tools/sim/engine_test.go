package sim_test

import (
	"math"
	"testing"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tools/sim"
)

func onEngine(h sim.Hardware, hosts int, c plan.Collective, a plan.Algorithm, blockGBps float64, sizes ...int) []sim.EngineResult {
	return must(must(sim.NewCluster(h, hosts, 8)).PredictEngine(c, a, blockGBps, sizes)).Results
}

// The expected times are worked out by hand. Were the network and the host's links to take turns, their times would add up.
func TestTheEngineRunsAtThePaceOfItsSlowestPart(t *testing.T) {
	const bytes, xgmi = 8 << 30, 48e3
	for name, test := range map[string]struct {
		nicGBps, blockGBps float64
		perByte            func(blocks int) float64
	}{
		"xGMI":       {50, 1000, func(int) float64 { return 2.0 / 8 / xgmi }},
		"a slow NIC": {20, 1000, func(int) float64 { return 2.0 / 2 / 8 / 20e3 }},
		"the blocks": {50, 0.05, func(blocks int) float64 { return 2 * 15.0 / 16 / float64(blocks) / 50 }},
	} {
		got := onEngine(sim.Hardware{Machine: mi300x(1), NICGBps: test.nicGBps}, 2, plan.AllReduce, plan.Ring, test.blockGBps, bytes)[0]
		if want := test.perByte(got.Blocks) * bytes; got.Predicted < 0.99*want || got.Predicted > 1.1*want {
			t.Errorf("%s: got %+v, want %.0f us", name, got, want)
		}
	}
}

// Selection has only formulas, and the engine's simulation runs the plans.
func TestSelectionBetweenHostsIsNearTheBest(t *testing.T) {
	h, sizes := sim.Hardware{Machine: mi300x(1)}, []int{8 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20}
	for _, c := range []plan.Collective{plan.AllReduce, plan.AllGather, plan.ReduceScatter} {
		chosen := onEngine(h, 4, c, plan.AnyAlgorithm, 0, sizes...)
		for _, a := range []plan.Algorithm{plan.Ring, plan.Tree, plan.PAT} {
			if !plan.Applies(c, a) {
				continue
			}
			for i, other := range onEngine(h, 4, c, a, 0, sizes...) {
				if chosen[i].Predicted > 1.2*other.Predicted {
					t.Errorf("%v: selection takes %+v, and not %+v", c, chosen[i], other)
				}
			}
		}
	}
}

func TestShortGathersTakeTheTimeOfTheirRounds(t *testing.T) {
	for _, c := range []plan.Collective{plan.AllGather, plan.ReduceScatter} {
		var times []float64
		for _, hosts := range []int{4, 16, 64} {
			got := onEngine(sim.Hardware{Machine: mi300x(1)}, hosts, c, plan.AnyAlgorithm, 0, 16*8*hosts)[0]
			if times = append(times, got.Predicted); got.Algorithm != "pat" {
				t.Errorf("%v on %d hosts: got %+v", c, hosts, got)
			}
		}
		if first, second := times[1]-times[0], times[2]-times[1]; math.Abs(second/first-1) > 0.25 {
			t.Errorf("%v takes %.0f us on 4, 16 and 64 hosts", c, times)
		}
	}
}
