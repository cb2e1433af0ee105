package algo

import (
	"math/bits"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// The tree algorithm sends half of the buffer through each of two binary trees.
func init() { register(Entry{Plan: plan.Tree, work: treeWork}) }

// dieHops is what the rounds inside a die add, since they wait for each other.
const dieHops = 6

func treeWork(m *Machine, s call.Shape) Work {
	switch {
	case m.Hosts.Several():
		return m.treeOfHostsWork(s)
	case !m.Tiered():
		w := m.neighboursWork(s, treeLoad(s, m.Ranks))
		w[BetweenGroups].Bytes = parts(s, 2) // from most roots, a tree crosses between the halves more than once
		return w
	}
	between := treeLoad(s, m.groups.Sets)
	rankBytes := between.Bytes
	if !s.Collective.Rooted() { // straight to one group in each channel, and back
		between = twoShotMessages(s.Collective, s, m.groups.Sets)
	}
	if s.Collective.Reduces() && m.placement.Dies != nil {
		between.Hops += dieHops
	}
	return m.groupsWork(between, rankBytes)
}

// treeOfHostsWork knows that on GPUs each level of an all-reduce waits for whole slices.
func (m *Machine) treeOfHostsWork(s call.Shape) Work {
	w := m.hostsWork(s, treeLoad(s, m.Hosts.Sets))
	switch between := &w[BetweenHosts]; {
	case m.fusesAcrossHosts(s):
		w[InBlock].Bytes = m.roundBytes(s.PartBytes()/(2*m.Hosts.Most), between.Hops/2+1)
	case m.GPUs != nil && !s.Collective.Rooted(): // the interpreter's are long, and its blocks' first ones climb together
		between.Bytes += float64((between.Hops - 1) * min(s.PartBytes(), m.Slots.Bytes*m.stripes()*m.Hosts.Fewest))
	}
	return w
}

// treeLoad is the load among n members.
func treeLoad(s call.Shape, n int) Load {
	depth := bits.Len(uint(n - 1))
	if s.Collective.Rooted() {
		return Load{Hops: depth + 1, Messages: 2, Bytes: parts(s, 1), Peers: min(2, n-1)}
	}
	return Load{Hops: 2 * depth, Messages: 4, Bytes: parts(s, 2), Peers: min(4, n-1)}
}
