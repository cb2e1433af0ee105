package topo

import (
	"cmp"
	"math/big"
	"slices"
	"strings"
)

// defaultMbps is what NCCL assumes of a NIC that states no speed.
const defaultMbps = 10_000

// NICGBps returns what a NIC carries each way: no more than its PCIe link, whatever it claims.
func (m *Machine) NICGBps(nic NIC) float64 {
	device, onPCI := m.Device(nic.BusID)
	stated := float64(cmp.Or(nic.Mbps, defaultMbps)) / 8000
	switch {
	case !onPCI:
		return stated
	case nic.Name == "":
		return device.GBps()
	default:
		return min(stated, device.GBps())
	}
}

// fastNICs leaves out those that are down, and those with under a third of the fastest one's speed, which are there
// for management. A nil usable allows all.
func (m *Machine) fastNICs(usable func(NIC) bool) []int { return m.nicsAbove(1.0/3, usable) }

// nicsAbove returns the usable NICs that are up and have at least that share of the fastest one's speed.
func (m *Machine) nicsAbove(share float64, usable func(NIC) bool) (fast []int) {
	fastest := 0.0
	for i, nic := range m.NICs {
		if !nic.Down && (usable == nil || usable(nic)) {
			fast, fastest = append(fast, i), max(fastest, m.NICGBps(nic))
		}
	}
	return slices.DeleteFunc(fast, func(i int) bool { return m.NICGBps(m.NICs[i]) < share*fastest })
}

// NearestNICs returns the indices of the fast and usable NICs that serve a GPU best, all equally well.
func (m *Machine) NearestNICs(gpu int, usable func(NIC) bool) (nearest []int) {
	var best []int
	for _, i := range m.fastNICs(usable) {
		speed := m.NICGBps(m.NICs[i])
		route := m.RouteToNIC(m.GPUs[gpu].BusID, m.NICs[i])
		remoteness := []int{int(route.Distance), 0, -int(speed * 1000)}
		if route.Distance == Switches {
			remoteness[1] = len(route.Up) + len(route.Down)
		}
		switch order := slices.Compare(remoteness, best); {
		case best == nil || order < 0:
			best, nearest = remoteness, []int{i}
		case order == 0:
			nearest = append(nearest, i)
		}
	}
	return nearest
}

// AssignNICs gives each GPU the index of one of its nearest NICs, or -1. GPUs with the same choice spread out,
// over adapters first and then over their ports.
func (m *Machine) AssignNICs(usable func(NIC) bool) []int {
	assigned, ports, adapters := make([]int, len(m.GPUs)), map[int]int{}, map[string]int{}
	for gpu := range m.GPUs {
		nearest := m.NearestNICs(gpu, usable)
		if assigned[gpu] = -1; nearest == nil {
			continue
		}
		assigned[gpu] = slices.MinFunc(nearest, func(a, b int) int {
			return cmp.Or(adapters[m.NICs[a].BusID]-adapters[m.NICs[b].BusID], ports[a]-ports[b])
		})
		ports[assigned[gpu]]++
		adapters[m.NICs[assigned[gpu]].BusID]++
	}
	return assigned
}

// WithNICs returns the machine with only these NICs, in their order. It looks up their NUMA nodes.
func (m *Machine) WithNICs(nics []NIC) *Machine {
	with := *m
	with.NICs = slices.Clone(nics)
	for i, nic := range nics {
		device, _ := m.Device(nic.BusID)
		with.NICs[i].NUMA = device.NUMA
	}
	return &with
}

// NICForProcess chooses a NIC for a rank without a GPU. affinities has the processors of each of the machine's ranks, up to
// and including that one. The ranks that are bound to a NUMA node take turns on its NICs, and the others on all. There must
// be a NIC that is up.
//
// Only the fastest count: those of half their speed tend to lead to storage, on a fabric that the others cannot reach.
func (m *Machine) NICForProcess(affinities [][]int) int {
	choices := func(cpus []int) []int {
		all, node := m.nicsAbove(2.0/3, nil), m.nodeOf(cpus)
		if own := slices.DeleteFunc(slices.Clone(all), func(i int) bool { return m.NICs[i].NUMA != node }); node != NoNUMA && len(own) > 0 {
			return own
		}
		return all
	}
	ranks, chosen := make([]int, len(m.NICs)), 0
	for _, cpus := range affinities {
		chosen = slices.MinFunc(choices(cpus), func(a, b int) int { return ranks[a] - ranks[b] })
		ranks[chosen]++
	}
	return chosen
}

// nodeOf returns the NUMA node that has all the processors, or NoNUMA.
func (m *Machine) nodeOf(cpus []int) int {
	for _, node := range m.CPUs {
		mask, valid := new(big.Int).SetString(strings.ReplaceAll(node.Affinity, ",", ""), 16)
		if valid && len(cpus) > 0 && !slices.ContainsFunc(cpus, func(cpu int) bool { return mask.Bit(cpu) == 0 }) {
			return node.NUMA
		}
	}
	return NoNUMA
}
