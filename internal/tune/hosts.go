package tune

import (
	"math/bits"

	"github.com/shoal/shoal/internal/plan"
)

// The prices of the network, in microseconds, after TCP between two ranks. A host's ranks share its bandwidth.
const (
	networkHop                 = 10
	networkMessage             = 3
	networkBytesPerMicrosecond = 2500
	// dda-flat has every rank add up every element, from frames that cannot land in the destination.
	repeatedBytesPerMicrosecond = 4500
)

// spread is how a communicator's ranks lie on its hosts.
type spread struct{ ranks, hosts, fewest, most int }

func spreadOf(hostOf []int) spread {
	sizes := map[int]int{}
	for _, host := range hostOf {
		sizes[host]++
	}
	s := spread{ranks: len(hostOf), hosts: len(sizes), fewest: len(hostOf)}
	for _, size := range sizes {
		s.fewest, s.most = min(s.fewest, size), max(s.most, size)
	}
	return s
}

func (s spread) spansHosts() bool { return s.hosts > 1 }

// tooWide reports whether a connection to every rank is more than a collective with a tree should cost.
func (s spread) tooWide() bool { return s.ranks-s.fewest > 2*bits.Len(uint(s.ranks)) }

// price adds the work inside a host, at the given costs, to that between hosts.
func (s spread) price(inside *Costs, c plan.Collective, choice Choice, lanes, partBytes int) float64 {
	direct := choice.Algorithm == plan.DDAFlat || choice.Algorithm == plan.DDATree
	gathers := c == plan.AllGather || c == plan.ReduceScatter
	e, local := effortOf(c, choice.Algorithm, s.hosts), 0.0
	switch {
	case direct:
		e = effortOf(c, choice.Algorithm, s.ranks)
		crossing := s.ranks - s.fewest
		if !c.Rooted() || choice.Algorithm == plan.DDATree { // every rank of a host sends
			busiest := min(s.most, s.ranks/2)
			crossing = busiest * (s.ranks - busiest)
		}
		e.volume *= float64(crossing) / float64(s.ranks-1)
	case choice.Algorithm == plan.Ring:
		e.messages *= lanes
		if gathers {
			e.volume = float64(s.ranks - s.fewest)
		}
	}
	if choice.Algorithm == plan.DDAFlat && c == plan.AllReduce {
		local = float64(s.ranks-1) * float64(partBytes) / repeatedBytesPerMicrosecond
	}
	if !direct && s.most > 1 {
		local = inside.price(plan.AllReduce, Choice{Algorithm: plan.DDATree, Protocol: choice.Protocol}, s.most, partBytes)
	}
	return local + float64(e.hops*networkHop+e.messages*networkMessage) + e.volume*float64(partBytes)/networkBytesPerMicrosecond
}
