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
	chunkBytes := call.AlignedChunkBytes(s.PartBytes(), owners)
	switch {
	case s.Protocol != plan.LL:
		return false
	case hasFusedEpilogue(&s):
		return m.rowsFitInline(&s, owners)
	case s.IsDense(m.GPUs.Uses[SharedHost]):
		return chunkBytes <= 2*m.GPUs.InlineBytes
	}
	return chunkBytes <= m.GPUs.InlineBytes
}

// minDirectBytes, for each block, is the least that repays the ranks' swapping of their buffers' locations.
const minDirectBytes = 96 << 10

// directIfWorthIt keeps to a fabric, because the direct pass reads peers' memory.
func (m *Machine) directIfWorthIt(s call.Shape) call.Kernel {
	longer := max(s.Collective.Parts(m.Ranks)) * s.PartBytes()
	if s.Protocol == plan.Simple && m.GPUs.Only(Fabric) && longer >= m.GPUs.Blocks*minDirectBytes {
		return call.InterpreterOrDirect
	}
	return call.Interpreter
}

func runsAllReduce(c plan.Collective) bool { return c == plan.AllReduce || c == plan.Barrier }
