package algo

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// dda-tree has each rank add up or pass on one chunk.
func init() {
	register(Entry{Plan: plan.DDATree, RankOrder: true, AllPairs: true, work: twoShotWork, fused: twoShotKernel, runs: reachesAll})
}

// hostFusion scales the bytes of the host engine's fused all-reduce. It was fitted on a Skylake Xeon, where two
// ranks are quicker with dda-flat up to about 24 KiB.
const hostFusion = 0.9

func twoShotWork(m *Machine, s call.Shape) Work {
	if m.Hosts.Several() {
		return m.allPairsWork(twoShotMessages(s.Collective, s, m.Ranks), true)
	}
	w := m.allPairsWork(m.relayed(s, m.twoShotLoad(s.Collective, s, m.Ranks)), true)
	if s.Collective == plan.Reduce { // the second shot goes only to the root
		w[BetweenGroups].Bytes = parts(s, m.groups.Most*(m.groups.Most+1)) / float64(m.Ranks)
	}
	return w
}

// twoShotMessages is the load among n members.
func twoShotMessages(c plan.Collective, s call.Shape, n int) Load {
	if c == plan.Broadcast {
		return Load{Hops: 2, Messages: n - 1, Bytes: parts(s, 1), Peers: n - 1}
	}
	return Load{Hops: 2, Messages: 2 * (n - 1), Bytes: allReduceBytes(s, n), Peers: n - 1}
}

// twoShotLoad is the load among n ranks of one host.
func (m *Machine) twoShotLoad(c plan.Collective, s call.Shape, n int) Load {
	load := twoShotMessages(c, s, n)
	if m.GPUs == nil && runsAllReduce(c) && s.Protocol == plan.Simple {
		load.Bytes *= hostFusion
	}
	return load
}

func twoShotKernel(m *Machine, s call.Shape) call.Kernel {
	switch {
	case !runsAllReduce(s.Collective):
		return m.exchangeKernel(s, true)
	case m.fitsInline(s, m.Ranks):
		return call.InlineTwoShot
	case s.Protocol == plan.Simple && m.GPUs.mayFetch() && m.rowsFitTwoShot(&s):
		return call.TwoShot
	default:
		return call.Interpreter
	}
}
