package gpu

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
)

// patterns describes the collectives that have an inline and a direct form, apart from all-reduce.
var patterns = [plan.NumCollectives]uint32{
	plan.AllGather: kernels.KeepsEach, plan.ReduceScatter: kernels.SendsEach | kernels.Reduces,
	plan.AllToAll: kernels.SendsEach | kernels.KeepsEach, plan.Broadcast: kernels.FromRoot,
}

// minDirectBytes, for each block, is the least that repays the ranks' swapping of locations.
const minDirectBytes = 96 << 10

// triesDirect gives the same answer on all ranks.
func (e *Engine) triesDirect(c *call.Call) bool {
	g := &e.geometry
	inParts, outParts := c.Collective.Parts(g.ranks)
	sliced := c.Collective == plan.Broadcast && g.ranks > 2
	return patterns[c.Collective] != 0 && c.Form == 0 && c.Protocol == plan.Simple && g.ranks > 1 && !g.portable &&
		(c.Algorithm == plan.DDAFlat && !sliced || c.Algorithm == plan.DDATree) &&
		max(inParts, outParts)*c.PartBytes() >= g.blocks*minDirectBytes
}

// directReach asks only for the buffers that peers use.
func (e *Engine) directReach(c *call.Call, o *order) kernels.Reach {
	switch {
	case c.Collective == plan.ReduceScatter:
		return e.reach(&c.Src, nil, o)
	case c.Collective == plan.Broadcast && int(c.Root) == e.rank:
		return e.reach(&c.Src, &c.Dst, o)
	case c.Collective == plan.AllToAll && c.Src.Device == c.Dst.Device: // peers would overwrite what has yet to be sent
		reach := e.reach(nil, nil, o)
		reach.Location[plan.Output] = call.Private
		return reach
	}
	return e.reach(nil, &c.Dst, o)
}

// reach takes nil for a buffer that no peer needs, whose location then means nothing.
func (e *Engine) reach(src, dst *call.Region, o *order) kernels.Reach {
	if e.loans != nil {
		e.loans.clerk.start()
	}
	reach := kernels.Reach{Windows: e.at(e.sections.windows), Grants: e.at(e.sections.grants), Drawn: e.at(e.sections.drawn)}
	for place, region := range [...]*call.Region{plan.Input: src, plan.Output: dst} {
		if region == nil {
			continue
		}
		if reach.Location[place] = e.windows.Locate(e.rank, region); reach.Location[place] == call.Private && e.loans != nil {
			reach.Location[place] = e.loans.locate(region, o.capture != 0)
		}
	}
	return reach
}
