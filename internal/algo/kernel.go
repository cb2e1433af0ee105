package algo

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// Kernel returns the kernel for a call whose algorithm and protocol are chosen. The host engine ignores it.
func (m *Machine) Kernel(s call.Shape) call.Kernel {
	switch e := Of(s.Algorithm); {
	case s.IsTransfer():
		return call.PointToPoint
	case s.Compressed():
		return call.Quantised
	case m.fusesAcrossHosts(s):
		return call.TwoShot
	case e == nil || e.fused == nil || m.GPUs == nil || m.GPUs.interpretsOnly() || m.Ranks == 1 || s.Form != 0:
		return call.Interpreter
	default:
		return e.fused(m, s)
	}
}

// fusesAcrossHosts needs a block for each channel, and plans whose tiers are just the hosts.
func (m *Machine) fusesAcrossHosts(s call.Shape) bool {
	if m.GPUs == nil || m.GPUs.HostRanks == 0 || m.placement != nil && m.placement.Groups != nil || s.Form != 0 || s.Collective.Rooted() {
		return false
	}
	return s.Algorithm == plan.Ring && m.GPUs.Blocks >= m.channels || s.Algorithm == plan.Tree && m.GPUs.Blocks >= 2
}

func (g *GPUs) interpretsOnly() bool { return g.StreamWaits || g.HostPeers || g.Uses[Network] }

// fitsInline takes the number of ranks that each reduce a chunk, or 1.
func (m *Machine) fitsInline(s call.Shape, owners int) bool {
	switch {
	case s.Protocol != plan.LL:
		return false
	case hasFusedEpilogue(&s):
		return m.rowsFitInline(&s, owners)
	case s.IsDense(m.GPUs.Uses[SharedHost]):
		return m.fitsFlagless(s.PartBytes(), owners)
	}
	return call.AlignedChunkBytes(s.PartBytes(), owners) <= m.GPUs.InlineBytes
}

func (m *Machine) fitsFlagless(bytes, owners int) bool {
	return m.GPUs.InlineBytes >= 0 && call.AlignedChunkBytes(bytes, owners) <= max(m.GPUs.FlaglessBytes, 2*m.GPUs.InlineBytes)
}

// exchangeKernel returns that kernel where it can run. In the forms that fetch, it reads its peers' memory.
func (m *Machine) exchangeKernel(s call.Shape, fetches bool) call.Kernel {
	if s.Protocol != plan.Simple || fetches && !m.GPUs.mayFetch() {
		return call.Interpreter
	}
	return call.Exchange
}

// mayFetch reports whether kernels may read what their peers leave for them, which is slow in peer memory over PCIe.
func (g *GPUs) mayFetch() bool { return g.Only(Fabric) || g.Only(SharedHost) }

func runsAllReduce(c plan.Collective) bool { return c == plan.AllReduce || c == plan.Barrier }
