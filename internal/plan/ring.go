package plan

import "slices"

// A ring is a cyclic order of ranks, seen from one of them.
type ring struct {
	order []int
	at    int // the viewer's place in order
}

// behind returns the rank that many places before the viewer.
func (r ring) behind(places int) int {
	n := len(r.order)
	return r.order[((r.at-places)%n+n)%n]
}

func (r ring) self() int { return r.order[r.at] }
func (r ring) prev() Ref { return wire(r.behind(1)) }
func (r ring) next() Ref { return wire(r.behind(-1)) }

// sumAround passes partial sums along until each rank's chunk is complete on that rank, which
// delivers it to the given targets.
func (r ring) sumAround(chunkOf func(rank int) int, to ...Ref) Lane {
	lane := Lane{step(0, copyTo(in(chunkOf(r.behind(1))), r.next()))}
	for hop := 2; hop < len(r.order); hop++ {
		lane = append(lane, step(0, Move{From: refs(r.prev(), in(chunkOf(r.behind(hop)))), To: refs(r.next())}))
	}
	return append(lane, step(0, Move{From: refs(r.prev(), in(chunkOf(r.self()))), To: to, Final: true}))
}

// passAround stores and forwards the other ranks' chunks, once each rank has sent its own.
func (r ring) passAround(chunkOf func(rank int) int) Lane {
	var lane Lane
	last := len(r.order) - 1
	for hop := 1; hop < last; hop++ {
		lane = append(lane, step(0, copyTo(r.prev(), r.next(), out(chunkOf(r.behind(hop))))))
	}
	return append(lane, step(0, copyTo(r.prev(), out(chunkOf(r.behind(last))))))
}

// perChannel builds one lane on each of the spec's rings.
func perChannel(spec Spec, rank, slicesPerLane int, lane func(r ring, channel int) Lane) *Program {
	p := &Program{Slices: spec.Channels * slicesPerLane, Lanes: make([]Lane, spec.Channels)}
	for channel := range p.Lanes {
		order := ringOrder(spec.Ranks, channel)
		p.Lanes[channel] = lane(ring{order, slices.Index(order, rank)}, channel)
	}
	return p
}

func ringAllReduce(spec Spec, rank int) *Program {
	return perChannel(spec, rank, spec.Ranks, func(r ring, channel int) Lane {
		chunkOf := func(owner int) int { return channel*spec.Ranks + owner }
		return append(r.sumAround(chunkOf, r.next(), out(chunkOf(rank))), r.passAround(chunkOf)...)
	})
}

func ringAllGather(spec Spec, rank int) *Program {
	return perChannel(spec, rank, 1, func(r ring, channel int) Lane {
		chunkOf := func(owner int) int { return owner*spec.Channels + channel }
		return append(Lane{step(0, copyTo(in(channel), r.next(), out(chunkOf(rank))))}, r.passAround(chunkOf)...)
	})
}

func ringReduceScatter(spec Spec, rank int) *Program {
	return perChannel(spec, rank, 1, func(r ring, channel int) Lane {
		return r.sumAround(func(owner int) int { return owner*spec.Channels + channel }, out(channel))
	})
}

func ringBroadcast(spec Spec, rank int) *Program {
	return perChannel(spec, rank, 1, func(r ring, channel int) Lane {
		return r.chainFrom(spec.Root).broadcast(channel)
	})
}

func ringReduce(spec Spec, rank int) *Program {
	return perChannel(spec, rank, 1, func(r ring, channel int) Lane {
		return r.chainFrom(spec.Root).reduce(channel)
	})
}

// chainFrom cuts the ring before root, which leaves a tree with one child per rank.
func (r ring) chainFrom(root int) treeNode {
	node := treeNode{parent: noParent}
	if r.self() != root {
		node.parent = r.behind(1)
	}
	if next := r.behind(-1); next != root {
		node.children = []int{next}
	}
	return node
}
