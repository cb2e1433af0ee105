package tune

import "github.com/shoal/shoal/internal/plan"

// hasGroups reports whether a host's ranks form groups, such as the packages of a node in CPX mode.
func (s *Selector) hasGroups() bool { return s.Placement != nil && s.Placement.Groups != nil }

// priceInGroups adds the time of the busiest link between two groups of one host to that of the busiest rank.
func (s *Selector) priceInGroups(c plan.Collective, choice Choice, partBytes int) float64 {
	groups := spreadOf(s.Placement.Groups)
	onLink := func(parts float64) float64 { return parts * float64(partBytes) / (s.Placement.GBps * 1e3) }
	if choice.Algorithm == plan.DDAFlat || choice.Algorithm == plan.DDATree {
		pairs := groups.most
		if !c.Rooted() || choice.Algorithm == plan.DDATree { // every rank of a group sends
			pairs *= groups.most
		}
		perPair := effortOf(c, choice.Algorithm, s.Ranks).volume / float64(s.Ranks-1)
		return s.Costs.price(c, choice, s.Ranks, partBytes) + onLink(float64(pairs)*perPair)
	}

	between, links := effortOf(c, choice.Algorithm, groups.hosts), min(s.Channels, plan.DistinctRings(groups.hosts))
	moved := between.volume
	switch {
	case c == plan.AllGather || c == plan.ReduceScatter:
		between.volume, moved = float64(s.Ranks-groups.fewest), float64(s.Ranks-1)
	case choice.Algorithm == plan.Tree && !c.Rooted(): // straight to one group in each lane, and back
		between, links = effortOf(c, plan.DDATree, groups.hosts), groups.hosts-1
	case choice.Algorithm == plan.Tree:
		links = 2
	}
	hops := between.hops + 2
	if choice.Algorithm == plan.Tree && c.Reduces() && s.Placement.Dies != nil {
		hops += 6 // the rounds inside a die wait for each other
	}
	costs := &s.Costs
	return costs.Start + float64(hops)*costs.Hop[choice.Protocol] + float64(between.messages+2*groups.most)*costs.Message +
		moved*float64(partBytes)/costs.BytesPerMicrosecond[choice.Protocol] + onLink(between.volume/float64(links))
}
