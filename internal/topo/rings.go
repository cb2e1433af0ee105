package topo

import (
	"cmp"
	"math"
	"slices"
)

const (
	// ringCount is as many channels as a ring has by default.
	ringCount = 4
	// ringBudget bounds the steps of one search, which starts with the greedy ring and improves on it.
	ringBudget = 20_000
	// pcieCost keeps rings off PCIe wherever other links can close them.
	pcieCost = 1e3
)

// findRings returns orders of the ranks that take the fastest links, each avoiding those that the earlier ones
// load. It returns nil if all ways are alike.
func findRings(gpus []int, ways [][]Connection) (rings [][]int) {
	load := map[[2]int]float64{}
	cost := func(from, to int) float64 {
		switch way := ways[gpus[from]][gpus[to]]; way.Kind {
		case "":
			return 0
		case PCIe: // every ring takes each GPU's one link, so only the distance differs
			return pcieCost * float64(int(1)<<way.Distance)
		default:
			time := (load[[2]int{gpus[from], gpus[to]}] + 1) / way.GBps
			return time * time // so that the slowest link weighs most
		}
	}
	for len(rings) < ringCount {
		s := ringSearch{budget: ringBudget, lowest: math.Inf(1)}
		cheapest, dearest := math.Inf(1), 0.0
		for from := range gpus {
			s.costs = append(s.costs, make([]float64, len(gpus)))
			for to := range gpus {
				if s.costs[from][to] = cost(from, to); gpus[from] != gpus[to] {
					cheapest, dearest = min(cheapest, cost(from, to)), max(dearest, cost(from, to))
				}
			}
		}
		if rings == nil && cheapest == dearest {
			return nil
		}
		s.extend([]int{0}, 0)
		for i, from := range s.best {
			load[[2]int{gpus[from], gpus[s.best[(i+1)%len(gpus)]]}]++
		}
		rings = append(rings, s.best)
	}
	return rings
}

// ringSearch looks for the cheapest cycle through all ranks, depth first.
type ringSearch struct {
	costs  [][]float64
	budget int
	best   []int
	lowest float64
}

func (s *ringSearch) extend(path []int, spent float64) {
	last := s.costs[path[len(path)-1]]
	if len(path) == len(s.costs) {
		if spent+last[0] < s.lowest {
			s.best, s.lowest = slices.Clone(path), spent+last[0]
		}
		return
	}
	var unvisited []int
	for rank := range s.costs {
		if !slices.Contains(path, rank) {
			unvisited = append(unvisited, rank)
		}
	}
	slices.SortStableFunc(unvisited, func(a, b int) int { return cmp.Compare(last[a], last[b]) })
	for _, next := range unvisited {
		if s.budget -= len(unvisited); s.best != nil && (s.budget < 0 || spent+last[next] >= s.lowest) {
			return
		}
		s.extend(append(path, next), spent+last[next])
	}
}
