package tune

import (
	"fmt"
	"testing"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

func choose(t *testing.T, machine *algo.Machine, request call.Shape) string {
	t.Helper()
	choice, err := (&Selector{Policy{Config: config.Default()}, machine}).Choose(&request)
	if err != nil {
		t.Fatal(err)
	}
	return fmt.Sprintf("%v/%v", choice.Algorithm, choice.Protocol)
}

// The expected choices were the fastest of all in `shoal bench` on one H100 or H200.
func TestGPUChoicesFollowTheMeasurements(t *testing.T) {
	for _, c := range []struct {
		ranks, bytes int
		want         string
	}{
		{2, 1 << 10, "dda-flat/ll"}, {2, 256 << 10, "dda-flat/ll"}, {2, 4 << 20, "dda-tree/simple"},
		{4, 16 << 10, "dda-flat/ll"}, {4, 256 << 10, "dda-tree/ll"}, {4, 4 << 20, "dda-tree/simple"},
		{8, 16 << 10, "dda-flat/ll"}, {8, 256 << 10, "dda-tree/ll"}, {8, 1 << 20, "dda-tree/simple"},
	} {
		blocks := 128 / c.ranks
		request := call.Shape{Collective: plan.AllReduce, Type: reduce.Uint8, Count: c.bytes}
		if got := choose(t, sharedH200(c.ranks, blocks), request); got != c.want {
			t.Errorf("%d bytes on %d ranks: got %s, want %s", c.bytes, c.ranks, got, c.want)
		}
	}
}

func TestUnsafeLL128GivesWayToSimple(t *testing.T) {
	request := call.Shape{Collective: plan.AllGather, Count: 64, Algorithm: plan.Ring, Protocol: plan.LL128}
	for machine, want := range map[*algo.Machine]string{overNVLink(4): "ring/ll128", overPCIe(4): "ring/simple"} {
		if got := choose(t, machine, request); got != want {
			t.Errorf("over %v: got %s, want %s", machine.GPUs.Uses, got, want)
		}
	}
}

func TestSumsOnOneHostKeepRankOrder(t *testing.T) {
	for _, machine := range []func(int) *algo.Machine{oneHost, overNVLink, overXGMI} {
		for _, c := range []plan.Collective{plan.AllReduce, plan.ReduceScatter, plan.Reduce} {
			for ranks := 1; ranks <= 64; ranks++ {
				for count := 1; count < 1<<34; count *= 8 {
					if got := choose(t, machine(ranks), call.Shape{Collective: c, Count: count}); got[:3] != "dda" {
						t.Fatalf("%v of %d bytes on %d ranks runs as %s", c, count, ranks, got)
					}
				}
			}
		}
	}
}
