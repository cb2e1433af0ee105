package rank

import (
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/msccl"
	"github.com/shoal/shoal/internal/tune"
)

// ringChannels is how many lanes a ring has, between hosts or where the ranks allow so many different rings.
const ringChannels = host.Workers

// selection is what a rank has loaded to choose plans with.
type selection struct {
	files []*msccl.Algorithm
}

// loadSelection involves no other rank. All ranks must get the same values from it.
func (r *Rank) loadSelection() (values []config.Value, err error) {
	if err := tune.CheckDeterministic(r.config); err != nil {
		return nil, err
	}
	r.selection.files, err = tune.LoadFiles(r.config, r.Group.Size())
	return []config.Value{tune.DescribeFiles(r.selection.files)}, err
}

func (r *Rank) newRouter(costs tune.Costs, hosts []int) *tune.Router {
	s := tune.Selector{
		Config: r.config, Costs: costs, Ranks: r.Group.Size(), Files: r.selection.files,
		Hosts: hosts, Channels: ringChannels,
	}
	if s.Hosts == nil {
		s.Channels = max(2, min(ringChannels, plan.DistinctRings(s.Ranks)))
	}
	if costs.OnGPU {
		s.Placement = r.placement
	}
	return &tune.Router{Selector: s, Rank: r.Group.Rank()}
}
