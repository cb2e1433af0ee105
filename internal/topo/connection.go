package topo

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
)

// inPackageGBps is what the amdgpu driver states. It is a constant, not a measurement.
const inPackageGBps = 819.2

// Connection is the best direct way from one GPU to another.
type Connection struct {
	Kind  Kind // "" from a GPU to itself
	Count int  // of xGMI links or NVLinks
	// GBps is a planning figure for one direction, when nothing else uses the way.
	GBps float64
	// InPackage is between partitions of one GPU, and Switched through NVSwitches.
	InPackage, Switched bool
	Distance            Distance // in the PCIe tree, whatever the kind
}

// LinkGBps returns a planning figure for one of the GPU's xGMI links or NVLinks, in one direction.
func (g GPU) LinkGBps(kind Kind) float64 {
	capability, _ := strconv.Atoi(strings.TrimPrefix(g.Arch, "sm_"))
	switch {
	case kind == XGMI && partitionable(g.Arch):
		return 48
	case kind == XGMI && g.Arch == "gfx90a":
		return 36
	case kind == XGMI:
		return 24
	case capability >= 100:
		return 40.1
	case capability >= 90:
		return 20.6
	default:
		return 20
	}
}

// Connections returns the way from each GPU to each other.
func (m *Machine) Connections() [][]Connection {
	direct, toSwitches := map[[2]string]Link{}, map[string]int{}
	for _, link := range m.Links {
		if link.ToSwitch {
			toSwitches[link.From] += link.Count
		} else {
			direct[[2]string{link.From, link.To}] = link
		}
	}
	all := make([][]Connection, len(m.GPUs))
	for i, from := range m.GPUs {
		all[i] = make([]Connection, len(m.GPUs))
		for j, to := range m.GPUs {
			if i == j {
				continue
			}
			route := m.Route(from.BusID, to.BusID)
			c := Connection{Kind: PCIe, GBps: route.GBps(), Distance: route.Distance}
			link, linked := direct[[2]string{from.BusID, to.BusID}]
			switch switched := min(toSwitches[from.BusID], toSwitches[to.BusID]); {
			case from.Package == to.Package:
				c.Kind, c.Count, c.GBps, c.InPackage = XGMI, 1, inPackageGBps, true
			case linked:
				c.Kind, c.Count, c.GBps = link.Kind, link.Count, float64(link.Count)*from.LinkGBps(link.Kind)
			case switched > 0:
				c.Kind, c.Count, c.GBps, c.Switched = NVLink, switched, float64(switched)*from.LinkGBps(NVLink), true
			}
			all[i][j] = c
		}
	}
	return all
}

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

// NearestNICs returns the indices of the usable NICs that serve a GPU best, all equally well. NICs that are
// down do not count, nor those with under a quarter of the fastest one's speed, which are there for management.
// A nil usable allows all.
func (m *Machine) NearestNICs(gpu int, usable func(NIC) bool) (nearest []int) {
	var candidates []int
	fastest := 0.0
	for i, nic := range m.NICs {
		if !nic.Down && (usable == nil || usable(nic)) {
			candidates, fastest = append(candidates, i), max(fastest, m.NICGBps(nic))
		}
	}
	var best []int
	for _, i := range candidates {
		speed := m.NICGBps(m.NICs[i])
		route := m.RouteToNIC(m.GPUs[gpu].BusID, m.NICs[i])
		remoteness := []int{int(route.Distance), 0, -int(speed * 1000)}
		if route.Distance == Switches {
			remoteness[1] = len(route.Up) + len(route.Down)
		}
		switch order := slices.Compare(remoteness, best); {
		case speed < fastest/4:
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
