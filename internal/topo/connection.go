package topo

import (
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
	case kind == XGMI && g.Arch == "gfx950":
		return 61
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
