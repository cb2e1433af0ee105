package topo

import (
	"slices"

	"github.com/shoal/shoal/internal/plan"
)

// FewestToPlace is the least number of GPUs whose order can matter.
const FewestToPlace = 4

// Place says how the ranks of one host lie, given the index of each one's GPU. It returns nil if all are
// equally near each other.
func (m *Machine) Place(gpus []int) *plan.Placement {
	used := slices.Compact(slices.Sorted(slices.Values(gpus)))
	if len(used) < FewestToPlace {
		return nil
	}
	ways := m.Connections()
	inPackage := func(c Connection) bool { return c.InPackage }
	inMesh := func(c Connection) bool { return c.Kind != PCIe }
	for _, near := range []func(Connection) bool{inPackage, inMesh} {
		if groups, count := components(used, ways, near); 1 < count && count < len(used) {
			return m.grouped(gpus, groups, ways)
		}
	}
	if rings := findRings(gpus, ways); rings != nil {
		return &plan.Placement{Rings: rings}
	}
	return nil
}

// components gives the same number to GPUs that a chain of near ones joins.
func components(gpus []int, ways [][]Connection, near func(Connection) bool) (numbers map[int]int, count int) {
	numbers = map[int]int{}
	var visit func(gpu int)
	visit = func(gpu int) {
		numbers[gpu] = count
		for _, next := range gpus {
			if _, seen := numbers[next]; !seen && near(ways[gpu][next]) {
				visit(next)
			}
		}
	}
	for _, gpu := range gpus {
		if _, seen := numbers[gpu]; !seen {
			visit(gpu)
			count++
		}
	}
	return numbers, count
}

func (m *Machine) grouped(gpus []int, groups map[int]int, ways [][]Connection) *plan.Placement {
	p := &plan.Placement{}
	for _, gpu := range gpus {
		p.Groups, p.Dies = append(p.Groups, groups[gpu]), append(p.Dies, m.GPUs[gpu].Die())
		for _, other := range gpus {
			if speed := ways[gpu][other].GBps; groups[gpu] != groups[other] && (p.GBps == 0 || speed < p.GBps) {
				p.GBps = speed
			}
		}
	}
	if slices.Max(p.Dies) == 0 {
		p.Dies = nil
	}
	return p
}

// Join combines the hosts' placements, any of which may be nil, into one for the job. ranks lists each host's ranks in
// order; a rank that it leaves out has no place.
func Join(size int, ranks [][]int, hosts []*plan.Placement) *plan.Placement {
	if len(hosts) == 1 && len(ranks[0]) == size {
		return hosts[0]
	}
	all := &plan.Placement{Groups: make([]int, size), Dies: make([]int, size)}
	for host, p := range hosts {
		if p == nil || p.Groups == nil {
			continue
		}
		if all.GBps == 0 || p.GBps < all.GBps {
			all.GBps = p.GBps
		}
		for i, rank := range ranks[host] {
			if all.Groups[rank] = p.Groups[i]; p.Dies != nil {
				all.Dies[rank] = p.Dies[i]
			}
		}
	}
	if all.GBps == 0 {
		return nil
	}
	if slices.Max(all.Dies) == 0 {
		all.Dies = nil
	}
	return all
}
