package algo

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// A ring passes each chunk from neighbour to neighbour, so it loads a shared link least.
func init() { register(Entry{Plan: plan.Ring, work: ringWork}) }

func ringWork(m *Machine, s call.Shape) Work {
	if !m.Tiered() {
		return m.neighboursWork(s, m.ringLoad(s, m.Ranks))
	}
	sets := m.groups
	if m.Hosts.Several() {
		sets = m.Hosts
	}
	between := m.ringLoad(s, sets.Sets)
	rankBytes := between.Bytes
	if gathers(s.Collective) { // every rank has a part, not every set
		between.Bytes, rankBytes = parts(s, m.Ranks-sets.Fewest), parts(s, m.Ranks-1)
	}
	if m.Hosts.Several() {
		between.Messages *= m.channels
		w := m.hostsWork(s, between)
		w[InBlock].Bytes = m.ringRoundsBytes(s, between.Hops)
		return w
	}
	return m.groupsWork(between, rankBytes/m.ringBlocks())
}

// ringRoundsBytes charges each hop of the two-shot kernel for its round inside the host. That hides behind other work as
// the blocks get two slices each.
func (m *Machine) ringRoundsBytes(s call.Shape, hops int) float64 {
	if !m.fusesAcrossHosts(s) {
		return 0
	}
	chunk, hidden := s.PartBytes()/m.channels, max(1, 2*m.stripes()/m.channels*m.Slots.LeastBytes)
	if !gathers(s.Collective) {
		chunk /= m.Ranks
	}
	return m.roundBytes(chunk, hops) * float64(max(0, hidden-chunk)) / float64(hidden)
}

// ringLoad is the load among n members.
func (m *Machine) ringLoad(s call.Shape, n int) Load {
	links := min(m.channels, plan.DistinctRings(n))
	switch {
	case s.Collective.Rooted():
		return Load{Hops: n, Messages: 1, Bytes: parts(s, 1), Peers: links}
	case gathers(s.Collective):
		return Load{Hops: n, Messages: n - 1, Bytes: parts(s, n-1), Peers: links}
	default:
		return Load{Hops: 2 * (n - 1), Messages: 2 * (n - 1), Bytes: allReduceBytes(s, n), Peers: links}
	}
}

func gathers(c plan.Collective) bool { return c == plan.AllGather || c == plan.ReduceScatter }
