package tune

import (
	"testing"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

func TestLargeSumsInCPXStayInsidePackagesFirst(t *testing.T) {
	p := &plan.Placement{GBps: 48}
	for rank := range 64 {
		p.Groups, p.Dies = append(p.Groups, rank/8), append(p.Dies, rank%8/2)
	}
	s := Selector{Config: config.Default(), Costs: PeerGPU(8, -1, true), Ranks: 64, Channels: 4, Placement: p}
	request := call.Shape{Collective: plan.AllReduce, Type: reduce.Float32, Count: 32 << 20}
	for deterministic, want := range map[bool]plan.Algorithm{false: plan.Tree, true: plan.DDATree} {
		s.Config.Deterministic = deterministic
		if choice, err := s.Choose(&request); err != nil || choice.Algorithm != want {
			t.Errorf("deterministic %v: got %v and %v, want %v", deterministic, choice.Algorithm, err, want)
		}
	}
}
