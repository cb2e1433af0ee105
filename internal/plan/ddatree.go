package plan

import "slices"

// dda-tree gives each rank one slice to look after. It takes two hops where dda-flat takes one, but
// a link carries a slice or two in place of the whole buffer.

func slicedAllReduce(spec Spec, rank int) *Program {
	peers := others(spec.Ranks, rank)
	return oneLane(spec.Ranks,
		step(0, sendEach(peers)...),
		step(1, sumOwnSlice(spec, rank, keepAndSend(out(rank), peers))),
		step(2, receiveEach(peers)...))
}

func slicedReduce(spec Spec, rank int) *Program {
	peers := others(spec.Ranks, rank)
	if rank != spec.Root {
		return oneLane(spec.Ranks,
			step(0, sendEach(peers)...),
			step(1, sumOwnSlice(spec, rank, refs(wire(spec.Root)))))
	}
	return oneLane(spec.Ranks,
		step(0, sendEach(peers)...),
		step(1, sumOwnSlice(spec, rank, refs(out(rank)))),
		step(2, receiveEach(peers)...))
}

func sumOwnSlice(spec Spec, rank int, to []Ref) Move {
	return Move{From: inRankOrder(spec.Ranks, rank, in(rank)), To: to, Final: true}
}

// slicedBroadcast gives the root no slice of its own, so the root sends the buffer exactly once.
func slicedBroadcast(spec Spec, rank int) *Program {
	sliceOf := func(peer int) int { return (peer - spec.Root - 1 + spec.Ranks) % spec.Ranks }
	peers := slices.DeleteFunc(others(spec.Ranks, rank), func(peer int) bool { return peer == spec.Root })
	moves := make([]Move, len(peers))
	if rank == spec.Root {
		for i, peer := range peers {
			moves[i] = copyTo(in(sliceOf(peer)), wire(peer), out(sliceOf(peer)))
		}
		return oneLane(spec.Ranks-1, step(0, moves...))
	}
	share := step(0, copyTo(wire(spec.Root), keepAndSend(out(sliceOf(rank)), peers)...))
	if len(peers) == 0 {
		return oneLane(1, share)
	}
	for i, peer := range peers {
		moves[i] = copyTo(wire(peer), out(sliceOf(peer)))
	}
	return oneLane(spec.Ranks-1, share, step(1, moves...))
}
