package tune

import (
	"testing"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

func onHosts(hosts, each int) *algo.Machine {
	var hostOf []int
	for rank := range hosts * each {
		hostOf = append(hostOf, rank/each)
	}
	return algo.OnHosts(len(hostOf), hostOf, false)
}

func TestChoicesAcrossHosts(t *testing.T) {
	for _, c := range []struct {
		hosts, each   int
		collective    plan.Collective
		bytes         int
		deterministic bool
		want          plan.Algorithm
	}{
		{2, 1, plan.AllReduce, 32 << 10, false, plan.DDAFlat},
		{2, 1, plan.AllReduce, 64 << 10, false, plan.DDATree},
		{2, 8, plan.AllReduce, 64 << 20, false, plan.Ring},
		{2, 8, plan.AllGather, 8 << 20, false, plan.Ring},
		{2, 8, plan.ReduceScatter, 8 << 20, false, plan.Ring},
		{2, 8, plan.AllReduce, 64 << 20, true, plan.DDATree},
		{256, 1, plan.AllReduce, 1 << 10, false, plan.Tree},
		{256, 1, plan.Broadcast, 1 << 10, false, plan.Tree},
		{256, 1, plan.Barrier, 0, true, plan.Tree},
	} {
		s := Selector{Policy{Config: config.Default()}, onHosts(c.hosts, c.each)}
		s.Config.Deterministic = c.deterministic
		got, err := s.Choose(&call.Shape{Collective: c.collective, Type: reduce.Uint8, Count: c.bytes})
		if err != nil || got.Algorithm != c.want || got.Protocol != plan.Simple {
			t.Errorf("%+v: got %+v, %v", c, got, err)
		}
	}
}
