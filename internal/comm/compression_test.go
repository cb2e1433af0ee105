package comm

import (
	"testing"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tune"
)

// A job that asks for compression must still run when it grows past the peers that a kernel can have.
func TestCallsTooWideToCompressStayExact(t *testing.T) {
	for _, c := range []struct {
		hosts      int
		collective plan.Collective
		want       bool
	}{{58, plan.AllReduce, true}, {59, plan.AllReduce, false}, {59, plan.AllGather, false}, {8, plan.AllToAll, true}, {9, plan.AllToAll, false}} {
		hostOf := make([]int, 8*c.hosts)
		for rank := range hostOf {
			hostOf[rank] = rank / 8
		}
		gpus := algo.GPUs{Uses: [algo.NumTransports]bool{algo.Fabric: true, algo.Network: true}, Domains: hostOf, Blocks: 32}
		router := tune.NewRouter(tune.Policy{Config: config.Default()}, algo.OnGPUs(len(hostOf), gpus, nil), 0)
		chooser := compressor{settings: config.Default(), ranks: len(hostOf), tiered: [2]*tune.Router{1: router}}
		out := call.Call{Shape: call.Shape{Collective: c.collective, Type: reduce.Float32, Count: 1 << 20}}
		chooser.choose(&out, config.CompressFP8, true)
		if err := router.Route(&out); err != nil || out.Compressed() != c.want {
			t.Errorf("%+v ran as %v: %v", c, out.Shape, err)
		}
	}
}
