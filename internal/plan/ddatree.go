package plan

import "slices"

// dda-tree gives each rank one chunk to look after. It takes two hops where dda-flat takes one, but
// a link carries a chunk or two in place of the whole buffer.

func twoShotAllReduce(spec Spec, rank int) *Program {
	peers := others(spec.Ranks, rank)
	return oneChannel(spec.Ranks,
		step(0, sendEach(peers)...),
		step(1, sumOwnChunk(spec, rank, keepAndSend(out(rank), peers))),
		step(2, receiveEach(peers)...))
}

func twoShotReduce(spec Spec, rank int) *Program {
	peers := others(spec.Ranks, rank)
	if rank != spec.Root {
		return oneChannel(spec.Ranks,
			step(0, sendEach(peers)...),
			step(1, sumOwnChunk(spec, rank, refs(wire(spec.Root)))))
	}
	return oneChannel(spec.Ranks,
		step(0, sendEach(peers)...),
		step(1, sumOwnChunk(spec, rank, refs(out(rank)))),
		step(2, receiveEach(peers)...))
}

func sumOwnChunk(spec Spec, rank int, to []Ref) Move {
	return Move{From: inRankOrder(spec.Ranks, rank, in(rank)), To: to, Final: true}
}

// twoShotBroadcast gives the root no chunk of its own, so the root sends the buffer exactly once.
func twoShotBroadcast(spec Spec, rank int) *Program {
	chunkOf := func(peer int) int { return (peer - spec.Root - 1 + spec.Ranks) % spec.Ranks }
	peers := slices.DeleteFunc(others(spec.Ranks, rank), func(peer int) bool { return peer == spec.Root })
	moves := make([]Move, len(peers))
	if rank == spec.Root {
		for i, peer := range peers {
			moves[i] = copyTo(in(chunkOf(peer)), wire(peer), out(chunkOf(peer)))
		}
		return oneChannel(spec.Ranks-1, step(0, moves...))
	}
	share := step(0, copyTo(wire(spec.Root), keepAndSend(out(chunkOf(rank)), peers)...))
	if len(peers) == 0 {
		return oneChannel(1, share)
	}
	for i, peer := range peers {
		moves[i] = copyTo(wire(peer), out(chunkOf(peer)))
	}
	return oneChannel(spec.Ranks-1, share, step(1, moves...))
}
