package algo

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// dda-flat has the fewest hops, but in an all-reduce every link carries the whole buffer.
func init() {
	register(Entry{Plan: plan.DDAFlat, RankOrder: true, AllPairs: true, work: oneShotWork, fused: oneShotKernel, runs: oneShotRuns})
}

// oneShotRuns knows that the plans that only move parts share out their peers among channels.
func oneShotRuns(m *Machine, c plan.Collective) bool {
	return c == plan.AllToAll || c == plan.Gather || c == plan.Scatter || reachesAll(m, c)
}

func reachesAll(m *Machine, _ plan.Collective) bool { return m.reaches(m.Ranks - 1) }

func oneShotWork(m *Machine, s call.Shape) Work {
	load := Load{Hops: 1, Messages: m.Ranks - 1, Bytes: parts(s, m.Ranks-1)}
	w := m.allPairsWork(load, !s.Collective.Rooted())
	if m.Hosts.Several() && s.Collective == plan.AllReduce { // every rank adds up every element
		w[Adding].Bytes = load.Bytes
	}
	return w
}

// minRootedBytes returns the least that each of a root's blocks must move for the exchange kernel to run. There every rank
// waits for every other, whereas under the interpreter a rank whose data fits its queues goes on to its next call.
func minRootedBytes(s *call.Shape) int {
	if s.Collective.Reduces() && !s.IsFloatSum() { // which the interpreter does several times slower
		return 16 << 10
	}
	return 64 << 10
}

func oneShotKernel(m *Machine, s call.Shape) call.Kernel {
	c, inline := s.Collective, m.fitsInline(s, 1)
	switch {
	case runsAllReduce(c) && inline:
		return call.InlineOneShot
	case c == plan.Barrier, s.Epilogue != 0: // only a plan can add a residual
		return call.Interpreter
	case inline:
		return call.InlineExchange
	case c == plan.Broadcast && m.Ranks > 2: // the exchange kernel shares out the root's buffer, as dda-tree does
		return call.Interpreter
	case c.Rooted() && m.Ranks*s.PartBytes() < m.GPUs.Blocks*minRootedBytes(&s):
		return call.Interpreter
	default:
		return m.exchangeKernel(s, c == plan.AllGather || c == plan.Broadcast)
	}
}
