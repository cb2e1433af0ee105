package plan

import "math/bits"

// This file is the vocabulary that the algorithms are written in.

func in(chunk int) Ref  { return Ref{Input, chunk} }
func out(chunk int) Ref { return Ref{Output, chunk} }
func wire(peer int) Ref { return Ref{Wire, peer} }

func refs(list ...Ref) []Ref { return list }

func wires(peers []int) []Ref {
	list := make([]Ref, len(peers), len(peers)+1)
	for i, peer := range peers {
		list[i] = wire(peer)
	}
	return list
}

func copyTo(from Ref, to ...Ref) Move { return Move{From: refs(from), To: to} }

// keepAndSend returns the targets of a move that stores a chunk and sends it to each peer.
func keepAndSend(chunk Ref, peers []int) []Ref { return append(wires(peers), chunk) }

// inRankOrder returns one source per rank: the rank's own chunk, and a link from every other.
func inRankOrder(ranks, rank int, own Ref) []Ref {
	sources := make([]Ref, ranks)
	for peer := range sources {
		sources[peer] = wire(peer)
	}
	sources[rank] = own
	return sources
}

// others lists every rank but one, starting after it so that ranks do not all turn to the same peer.
func others(ranks, rank int) []int {
	peers := make([]int, ranks-1)
	for i := range peers {
		peers[i] = (rank + 1 + i) % ranks
	}
	return peers
}

// sendEach sends every peer the input chunk that bears its number.
func sendEach(peers []int) []Move {
	moves := make([]Move, len(peers), len(peers)+1)
	for i, peer := range peers {
		moves[i] = copyTo(in(peer), wire(peer))
	}
	return moves
}

// receiveEach receives from every peer the output chunk that bears its number.
func receiveEach(peers []int) []Move {
	moves := make([]Move, len(peers), len(peers)+1)
	for i, peer := range peers {
		moves[i] = copyTo(wire(peer), out(peer))
	}
	return moves
}

// batch returns up to count items from the first on, or none if there are too few.
func batch[T any](list []T, first, count int) []T {
	return list[min(first, len(list)):min(first+count, len(list))]
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func highestBit(n int) int { return 1 << (bits.Len(uint(n)) - 1) }

func step(lag int, moves ...Move) Step { return Step{Moves: moves, Lag: lag} }

func oneChannel(chunksPerPart int, steps ...Step) *Program {
	return &Program{ChunksPerPart: chunksPerPart, Channels: []Channel{steps}}
}
