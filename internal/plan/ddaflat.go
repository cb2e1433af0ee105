package plan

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
	peers := others(spec.Ranks, rank)
	return oneChannel(1,
		step(0, append(sendEach(peers), copyTo(in(rank), out(rank)))...),
		step(1, receiveEach(peers)...))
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
	if rank != spec.Root {
		return oneChannel(1, step(0, copyTo(in(0), wire(spec.Root))))
	}
	return oneChannel(1, step(0, append(receiveEach(others(spec.Ranks, rank)), copyTo(in(0), out(rank)))...))
}

func oneShotScatter(spec Spec, rank int) *Program {
	if rank != spec.Root {
		return oneChannel(1, step(0, copyTo(wire(spec.Root), out(0))))
	}
	return oneChannel(1, step(0, append(sendEach(others(spec.Ranks, rank)), copyTo(in(rank), out(0)))...))
}
