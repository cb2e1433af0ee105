package plan

import (
	"fmt"
	"slices"
)

// Placement says how ranks lie inside their hosts. It is the same on every rank.
type Placement struct {
	// Groups is equal for ranks of a host that are much nearer each other than the rest: the partitions of a
	// package, or the GPUs of one mesh. Ring and Tree then run between groups, with direct access inside each.
	Groups []int
	// Dies is equal for ranks of a group that Tree adds up first. Nil means that no group is divided.
	Dies []int
	// GBps is what one group can send another, over the narrowest link between two groups of a host.
	GBps float64
	// Rings holds orders of the ranks that follow the links, for channels in turn. It counts only on one host
	// without groups, where the first also orders the trees.
	Rings [][]int
}

func (p *Placement) check(ranks int) error {
	if p == nil {
		return nil
	}
	for _, list := range [][]int{p.Groups, p.Dies} {
		if list != nil && len(list) != ranks {
			return fmt.Errorf("places are given for %d ranks: give one for each of the %d", len(list), ranks)
		}
	}
	for _, ring := range p.Rings {
		sorted := slices.Compact(slices.Sorted(slices.Values(ring)))
		if len(ring) != ranks || len(sorted) != ranks || sorted[0] != 0 || sorted[ranks-1] != ranks-1 {
			return fmt.Errorf("the ring %v does not visit each of the %d ranks once", ring, ranks)
		}
	}
	return nil
}

// groups returns the ranks of each group of each host, or nil unless some host has several groups.
func (s Spec) groups() (hosts [][][]int) {
	if s.Placement == nil || s.Placement.Groups == nil {
		return nil
	}
	divided := false
	for _, members := range groupBy(inOrder(s.Ranks), s.Hosts) {
		groups := groupBy(members, s.Placement.Groups)
		hosts, divided = append(hosts, groups), divided || len(groups) > 1
	}
	if !divided {
		return nil
	}
	return hosts
}

// singleOrder returns the order of the ranks on a ring of one host.
func (s Spec) singleOrder(ring int) []int {
	if s.Placement != nil && len(s.Placement.Rings) > 0 {
		return s.Placement.Rings[ring%len(s.Placement.Rings)]
	}
	return ringOrder(s.Ranks, ring)
}

// groupOrder visits the hosts in turn. Rings differ in the links that they take between a host's groups, and in
// the groups at which they enter and leave it.
func groupOrder(hosts [][][]int, ring int) (order [][]int) {
	for _, groups := range hosts {
		turns := ringOrder(len(groups), ring)
		entry := slices.Index(turns, ring%len(groups))
		for i := range turns {
			order = append(order, groups[turns[(entry+i)%len(turns)]])
		}
	}
	return order
}

// groupBy splits ranks by their labels, keeping their order. Nil labels are all alike.
func groupBy(ranks, labels []int) (groups [][]int) {
	if labels == nil {
		return [][]int{ranks}
	}
	numbers := map[int]int{}
	for _, rank := range ranks {
		number, known := numbers[labels[rank]]
		if !known {
			number, groups = len(groups), append(groups, nil)
			numbers[labels[rank]] = number
		}
		groups[number] = append(groups[number], rank)
	}
	return groups
}

func inOrder(ranks int) []int {
	all := make([]int, ranks)
	for rank := range all {
		all[rank] = rank
	}
	return all
}
