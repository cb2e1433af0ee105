package algo

import (
	"math/bits"

	"github.com/shoal/shoal/internal/plan"
)

// RingChannels is how many channels a ring has, between hosts or where the ranks allow so many different rings.
const RingChannels = 4

// A ring of more ranks than longRing has one channel, because each makes its program longer by a move for every rank.
const longRing = 1024

// Machine is what selection knows of one engine of a communicator. It is the same on every rank.
type Machine struct {
	Ranks int
	// GPUs is nil for the host engine.
	GPUs *GPUs
	// Hosts is how the ranks lie on hosts, or in P2P domains.
	Hosts Spread
	// Adapters and Slots start as typical figures, which a communicator replaces with its own.
	Adapters Adapters
	Slots    Slots

	hostOf    []int
	placement *plan.Placement
	channels  int
	// groups is how the ranks of a single host lie behind links of groupGBps that they share.
	groups    Spread
	groupGBps float64
	// crowded says that the ranks outnumber their processors.
	crowded bool
}

// OnHosts describes host engines. hostOf has each rank's host, or is nil if there is one.
func OnHosts(ranks int, hostOf []int, crowded bool) *Machine {
	m := &Machine{Ranks: ranks, Hosts: SpreadOf(hostOf), hostOf: hostOf, channels: RingChannels, crowded: crowded}
	m.Slots = typicalHostSlots
	switch {
	case ranks > longRing:
		m.channels = 1
	case hostOf == nil:
		m.channels = max(2, min(RingChannels, plan.DistinctRings(ranks)))
	}
	return m
}

// OnGPUs describes GPU engines. The placement is nil where all the GPUs of a host are equally near.
func OnGPUs(ranks int, gpus GPUs, placement *plan.Placement) *Machine {
	hostOf := gpus.Domains
	if placement == nil || placement.Groups == nil {
		hostOf = narrowed(hostOf)
	}
	m := OnHosts(ranks, hostOf, false)
	m.GPUs, m.placement, m.Slots = &gpus, placement, typicalGPUSlots
	switch {
	case placement == nil || m.Hosts.Several():
	case placement.Groups != nil:
		m.groups, m.groupGBps = SpreadOf(placement.Groups), placement.GBps
	case placement.Rings != nil && m.OverPCIe():
		// An uneven PCIe tree is taken for two halves, as under two switches or sockets, with one link between them.
		m.groups, m.groupGBps = Spread{Ranks: ranks, Sets: 2, Fewest: ranks / 2, Most: ranks - ranks/2}, gpus.PairGBps
	}
	if m.OverXGMI() && (placement == nil || placement.Rings == nil) {
		m.useEveryLink()
	}
	return m
}

// Spec names the plan that the machine runs for a collective.
func (m *Machine) Spec(c plan.Collective, a plan.Algorithm, root int) plan.Spec {
	spec := plan.Spec{Collective: c, Algorithm: a, Ranks: m.Ranks, Root: root, Channels: m.channels, Hosts: m.hostOf, Placement: m.placement}
	if a == plan.PAT {
		spec.Channels = m.patChannels()
	}
	return spec
}

// InvariantSpec names a plan that adds every element of a part in the same order.
func (m *Machine) InvariantSpec(c plan.Collective, a plan.Algorithm, root int) plan.Spec {
	spec := m.Spec(c, a, root)
	if spec.SingleTree, spec.Placement = true, nil; m.GPUs != nil {
		spec.Hosts = narrowed(spec.Hosts)
	}
	return spec
}

// hostsOrRanks counts each rank of a single host as a host, as plans do.
func (m *Machine) hostsOrRanks() Spread {
	if m.Hosts.Several() {
		return m.Hosts
	}
	return Spread{Ranks: m.Ranks, Sets: m.Ranks, Fewest: 1, Most: 1}
}

// Tiered reports whether rings and trees run between hosts or groups, with direct access inside each.
func (m *Machine) Tiered() bool {
	return m.Hosts.Several() || m.placement != nil && m.placement.Groups != nil
}

// OverPCIe reports whether some GPUs exchange data over PCIe, through peer memory or host memory.
func (m *Machine) OverPCIe() bool {
	return m.GPUs != nil && (m.GPUs.Uses[PCIe] || m.GPUs.Uses[SharedHost])
}

// Spread is how ranks are divided into sets, such as hosts.
type Spread struct{ Ranks, Sets, Fewest, Most int }

// SpreadOf takes the number of each rank's set.
func SpreadOf(setOf []int) Spread {
	sizes := map[int]int{}
	for _, set := range setOf {
		sizes[set]++
	}
	s := Spread{Ranks: len(setOf), Sets: len(sizes), Fewest: len(setOf)}
	for _, size := range sizes {
		s.Fewest, s.Most = min(s.Fewest, size), max(s.Most, size)
	}
	return s
}

// Several reports whether there is more than one set.
func (s Spread) Several() bool { return s.Sets > 1 }

// TooWide reports whether a connection to every rank is more than a collective should cost.
func (s Spread) TooWide() bool { return s.Ranks-s.Fewest > 2*bits.Len(uint(s.Ranks)) }
