// Package order sorts events that wait for one another, or finds the cycle that prevents it.
package order

import "slices"

// Graph holds, for each of its events, the events that it waits for.
type Graph [][]int

// Wait records that an event cannot happen before another.
func (g Graph) Wait(event, earlier int) { g[event] = append(g[event], earlier) }

// Sort returns the events in an order that respects every wait. If there is none, it returns a
// cycle instead: each event waits for the next, and the first is the lowest.
func (g Graph) Sort() (sorted, cycle []int) {
	const (
		unseen = iota
		onPath
		done
	)
	state := make([]uint8, len(g))
	followed := make([]int, len(g))
	sorted = make([]int, 0, len(g))
	var path []int
	for start := range g {
		if state[start] == unseen {
			state[start], path = onPath, append(path, start)
		}
		for len(path) > 0 {
			event := path[len(path)-1]
			if followed[event] == len(g[event]) {
				state[event], path, sorted = done, path[:len(path)-1], append(sorted, event)
				continue
			}
			earlier := g[event][followed[event]]
			followed[event]++
			switch state[earlier] {
			case unseen:
				state[earlier], path = onPath, append(path, earlier)
			case onPath:
				cycle = path[slices.Index(path, earlier):]
				lowest := slices.Index(cycle, slices.Min(cycle))
				return nil, slices.Concat(cycle[lowest:], cycle[:lowest])
			}
		}
	}
	return sorted, nil
}

// Describe spells out what the first event of a cycle waits for, abridging a long cycle.
func Describe(cycle []int, name func(event int) string) string {
	const shown = 5
	text := "it waits for "
	for _, event := range cycle[1:min(len(cycle), shown+1)] {
		text += name(event) + ", which waits for "
	}
	if len(cycle) > shown+1 {
		text += "further steps that wait for "
	}
	return text + "this step"
}
