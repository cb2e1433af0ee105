package plan

import "slices"

// Eight fully connected GPUs are the common machine, and seven rings use every one of its links.
// The general construction finds only six.
var ringsOfEight = [][]int{
	{0, 1, 2, 3, 4, 5, 6, 7},
	{0, 2, 1, 3, 5, 4, 7, 6},
	{0, 3, 1, 4, 6, 2, 7, 5},
	{0, 4, 1, 5, 7, 2, 6, 3},
	{0, 5, 3, 6, 1, 7, 4, 2},
	{0, 6, 5, 2, 4, 3, 7, 1},
	{0, 7, 3, 2, 5, 1, 6, 4},
}

// DistinctRings returns how many channels a ring can have before two of them share a directed link.
func DistinctRings(ranks int) int {
	if ranks == len(ringsOfEight[0]) {
		return len(ringsOfEight)
	}
	return max(1, (ranks-1)/2*2)
}

// ringOrder returns the order of the ranks on a channel. Channel 0 is in rank order.
func ringOrder(ranks, channel int) []int {
	channel %= DistinctRings(ranks)
	if ranks == len(ringsOfEight[0]) {
		return ringsOfEight[channel]
	}
	rankOf := make([]int, ranks)
	for rank, vertex := range zigzag(ranks, 0) {
		rankOf[vertex] = rank
	}
	order := zigzag(ranks, channel/2)
	for i, vertex := range order {
		order[i] = rankOf[vertex]
	}
	if channel%2 == 1 {
		slices.Reverse(order)
	}
	return order
}

// zigzag returns the k-th of Walecki's edge-disjoint cycles through n vertices: k, k+1, k-1, k+2, ...
// around a circle of n-1, closed through the remaining vertex.
func zigzag(n, k int) []int {
	circle := n - 1
	cycle := make([]int, n)
	for i := range circle {
		offset := (i + 1) / 2
		if i%2 == 0 {
			offset = circle - offset
		}
		cycle[i] = (k + offset) % circle
	}
	cycle[circle] = circle
	return cycle
}
