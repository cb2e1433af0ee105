package algo

import (
	"math/bits"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// PAT gathers or adds up in log2 H rounds between hosts, but a bundle's chunks share a slot, so long calls need many
// passes. With two hosts it saves a ring nothing.
func init() {
	register(Entry{
		Plan: plan.PAT, work: patWork, runs: patRuns,
		competes: func(m *Machine, _ plan.Collective) bool { return m.Hosts.Sets > 2 },
	})
}

// patChannels is as many channels as run side by side.
func (m *Machine) patChannels() int { return min(max(m.stripes(), RingChannels), plan.MaxChannels) }

// patSlice returns the longest slice, or zero if the slots or the scratch are too small for any.
func (m *Machine) patSlice(c plan.Collective) (bytes int, sizes plan.PATSizes) {
	hosts := m.hostsOrRanks()
	sizes = plan.SizePAT(hosts.Sets, hosts.Fewest, hosts.Most, m.patChannels())
	program := plan.Program{Bundle: sizes.Bundle()}
	if c == plan.ReduceScatter {
		program.Scratch = sizes.Parts()
	}
	return m.Slots.sliceBytes(&program), sizes
}

func patRuns(m *Machine, c plan.Collective) bool {
	hosts := m.hostsOrRanks()
	slice, _ := m.patSlice(c)
	return slice > 0 && m.reaches(hosts.Most-1+2*bits.Len(uint(hosts.Sets-1)))
}

func patWork(m *Machine, s call.Shape) Work {
	hosts := m.hostsOrRanks()
	slice, sizes := m.patSlice(s.Collective)
	passes := max(1, call.CeilDiv(s.PartBytes(), max(1, slice)*max(1, m.stripes()/sizes.Channels)))
	rounds, bundles := bits.Len(uint(hosts.Sets-1)), hosts.Sets*sizes.Share/max(1, sizes.Between)
	between := Load{
		Hops: passes * (rounds + bundles/sizes.Channels/plan.Depth), Messages: passes * max(rounds, bundles),
		Bytes: parts(s, m.Ranks-hosts.Fewest), Peers: 1,
	}
	if !m.Hosts.Several() {
		// A round that reaches half way round crosses between the halves of a host from every rank.
		return Work{Inside: between, BetweenGroups: {Bytes: parts(s, m.crossingHalves())}}
	}
	w := m.hostsWork(s, between)
	batches := call.CeilDiv(sizes.Parts(), sizes.Inside)
	w[Inside].Hops *= passes * call.CeilDiv(batches, plan.Depth)
	w[Inside].Messages *= passes * batches
	return w
}

// crossingHalves returns the parts that PAT sends from one half of a ring of ranks to the other.
func (m *Machine) crossingHalves() (count int) {
	for reach := 1; reach < m.Ranks; reach *= 2 {
		count += min(reach, m.Ranks-reach) * min(reach, m.Ranks-reach)
	}
	return count
}
