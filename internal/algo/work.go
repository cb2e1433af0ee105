package algo

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// allPairsWork spreads a rank's load evenly over its peers, and charges the links that several pairs share.
// Unless allSend, all of the load is the root's.
func (m *Machine) allPairsWork(load Load, allSend bool) Work {
	load.Peers = m.Ranks - 1
	perPair := load.Bytes / float64(max(1, load.Peers))
	if m.Hosts.Several() {
		pairs, senders := m.Ranks-m.Hosts.Fewest, 1
		if busiest := min(m.Hosts.Most, m.Ranks/2); allSend {
			pairs, senders = busiest*(m.Ranks-busiest), m.Hosts.Fewest
		}
		load.Bytes, load.Peers = perPair*float64(pairs), senders
		return Work{BetweenHosts: load}
	}
	pairs := m.groups.Most
	if allSend {
		pairs *= m.groups.Most
	}
	return Work{Inside: load, BetweenGroups: {Bytes: perPair * float64(pairs)}}
}

// hostsWork adds the direct access inside each host to the load of a ring or a tree of hosts.
func (m *Machine) hostsWork(s call.Shape, between Load) Work {
	between.Peers = m.Hosts.Fewest
	w, most := Work{BetweenHosts: between}, m.Hosts.Most
	if most == 1 {
		return w
	}
	w[Inside] = m.twoShotLoad(plan.AllReduce, s, most)
	if buffer := max(s.Collective.Parts(m.Ranks)); buffer > 1 { // all but a rail's share of it passes once
		w[Inside].Bytes = parts(s, buffer*(most-1)) / float64(most)
	}
	return w
}

// roundBytes returns what a block of the two-shot kernel exchanges inside its host, in so many rounds of a short call.
func (m *Machine) roundBytes(chunkBytes, rounds int) float64 {
	return float64(rounds * (m.Hosts.Most - 1) * min(chunkBytes, m.Slots.LeastBytes))
}

// groupsWork adds the direct access inside each group to the load of a ring or a tree of groups. Each rank
// moves rankBytes.
func (m *Machine) groupsWork(between Load, rankBytes float64) Work {
	return Work{
		Inside:        {Hops: between.Hops + 2, Messages: between.Messages + 2*m.groups.Most, Bytes: rankBytes},
		BetweenGroups: {Bytes: between.Bytes / float64(max(1, between.Peers))},
	}
}

// neighboursWork is that of a ring or a tree of single ranks, which crosses between the halves of a host once.
func (m *Machine) neighboursWork(s call.Shape, load Load) Work {
	return Work{Inside: m.relayed(s, load), BetweenGroups: {Bytes: load.Bytes}}
}

// relayed returns the load of sharing out a root's work, which only adds to it where processors are too few.
func (m *Machine) relayed(s call.Shape, load Load) Load {
	if m.crowded && s.Collective.Rooted() {
		load.Messages, load.Bytes = max(load.Messages, m.Ranks), load.Bytes+parts(s, m.Ranks-1)
	}
	return load
}

// parts returns the bytes of so many of the call's parts.
func parts(s call.Shape, n int) float64 { return float64(n) * float64(s.PartBytes()) }

// allReduceBytes is the least that each of n members can send in an all-reduce.
func allReduceBytes(s call.Shape, n int) float64 { return parts(s, 2*(n-1)) / float64(n) }
