package plan

import "slices"

// dda-flat sends data straight to the ranks that need it, in one hop. Receiving lags sending by a
// pass, so the next slice is already on its way while a rank waits.

func oneShotAllReduce(spec Spec, rank int) *Program {
	return oneChannel(1,
		step(0, copyTo(in(0), wires(others(spec.Ranks, rank))...)),
		step(1, Move{From: inRankOrder(spec.Ranks, rank, in(0)), To: refs(out(0)), Final: true}))
}

func oneShotAllGather(spec Spec, rank int) *Program {
	peers := others(spec.Ranks, rank)
	return oneChannel(1,
		step(0, copyTo(in(0), keepAndSend(out(rank), peers)...)),
		step(1, receiveEach(peers)...))
}

func oneShotReduceScatter(spec Spec, rank int) *Program {
	return oneChannel(1,
		step(0, sendEach(others(spec.Ranks, rank))...),
		step(1, Move{From: inRankOrder(spec.Ranks, rank, in(rank)), To: refs(out(0)), Final: true}))
}

func oneShotAllToAll(spec Spec, rank int) *Program {
	return perPeers(spec, rank, func(peers []int, first bool) Channel {
		sends := sendEach(peers)
		if first {
			sends = append(sends, copyTo(in(rank), out(rank)))
		}
		return Channel{step(0, sends...), step(1, receiveEach(peers)...)}
	})
}

func oneShotBroadcast(spec Spec, rank int) *Program {
	if rank != spec.Root {
		return oneChannel(1, step(0, copyTo(wire(spec.Root), out(0))))
	}
	return oneChannel(1, step(0, copyTo(in(0), keepAndSend(out(0), others(spec.Ranks, rank))...)))
}

func oneShotReduce(spec Spec, rank int) *Program {
	if rank != spec.Root {
		return oneChannel(1, step(0, copyTo(in(0), wire(spec.Root))))
	}
	return oneChannel(1, step(0, Move{From: inRankOrder(spec.Ranks, rank, in(0)), To: refs(out(0)), Final: true}))
}

func oneShotGather(spec Spec, rank int) *Program {
	return perRootsPeers(spec, rank, receiveEach, copyTo(in(0), out(rank)), copyTo(in(0), wire(spec.Root)))
}

func oneShotScatter(spec Spec, rank int) *Program {
	return perRootsPeers(spec, rank, sendEach, copyTo(in(rank), out(0)), copyTo(wire(spec.Root), out(0)))
}

// perPeers shares out a rank's peers among as many channels as MaxPeers needs. The sum of two ranks' numbers picks
// their channel, so both find the same.
func perPeers(spec Spec, rank int, build func(peers []int, first bool) Channel) *Program {
	byChannel := make([][]int, 1)
	if spec.Ranks-1 > MaxPeers {
		byChannel = make([][]int, ceilDiv(spec.Ranks, MaxPeers))
	}
	for _, peer := range others(spec.Ranks, rank) {
		channel := (rank + peer) % spec.Ranks % len(byChannel)
		byChannel[channel] = append(byChannel[channel], peer)
	}
	p := &Program{ChunksPerPart: 1}
	for channel, peers := range byChannel {
		p.Channels = append(p.Channels, build(peers, channel == 0))
	}
	return p
}

// perRootsPeers gives the root its moves with each peer and its own, and any other rank the one move.
func perRootsPeers(spec Spec, rank int, each func(peers []int) []Move, own, other Move) *Program {
	return perPeers(spec, spec.Root, func(peers []int, first bool) Channel {
		switch {
		case rank == spec.Root && first:
			return Channel{step(0, append(each(peers), own)...)}
		case rank == spec.Root:
			return Channel{step(0, each(peers)...)}
		case slices.Contains(peers, rank):
			return Channel{step(0, other)}
		}
		return nil
	})
}
