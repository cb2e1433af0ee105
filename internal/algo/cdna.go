package algo

import "github.com/shoal/shoal/internal/plan"

// The prices of AMD's GPUs follow from two logs that AMD has published of RCCL's all-reduce: on eight MI300X, and on
// their 64 partitions. docs/amd.md shows how. Times are in microseconds.
const (
	cdnaStart = 7.3
	cdnaStep  = 0.5
	// XGMIRoundTrip is that of a flag between two GPUs.
	XGMIRoundTrip = 2.1
	// cdnaLinkShare is how much of its planning figure an xGMI link carries.
	cdnaLinkShare = 0.95
	// RCCLBlockGBps is what each of RCCL's blocks sends when they fill the links. Shoal's have twice the threads.
	RCCLBlockGBps = 4.2
	cdnaBlockRate = 2 * RCCLBlockGBps * gbps
)

// cdnaPayload differs from Payload because lines are half as long.
var cdnaPayload = [plan.NumProtocols]float64{plan.LL: 0.5, plan.LL128: 3.0 / 4, plan.Simple: 1}

// mostXGMILinks is those of one GPU in a mesh of eight.
const mostXGMILinks = 7

func (g *GPUs) cdnaPrices(p plan.Protocol, inline bool) (start float64, link Link) {
	hop := g.RoundTrip / 2
	if p == plan.Simple {
		hop += g.RoundTrip
	}
	if !inline {
		hop += cdnaStep
	}
	data := cdnaLinkShare * cdnaPayload[p] * gbps
	rate := slower(cdnaBlockRate*cdnaPayload[p]*float64(g.Blocks), g.EgressGBps*data)
	return cdnaStart, Link{Hop: hop, Message: GPUMessage, Rate: rate, PairRate: g.PairGBps * data}
}

// OverXGMI reports whether all ranks are AMD GPUs that one fabric joins.
func (m *Machine) OverXGMI() bool { return m.GPUs != nil && m.GPUs.CDNA && m.GPUs.Only(Fabric) }

// Volunteers reports whether the cost model may choose a protocol where others are allowed too. On AMD's GPUs ll128
// would gain a few microseconds, and only hardware can show that their lines always arrive whole.
func (m *Machine) Volunteers(p plan.Protocol) bool {
	return p != plan.LL128 || m.GPUs == nil || !m.GPUs.CDNA
}

// useEveryLink gives a ring as many channels as a mesh has rings that share no link. A switch needs none of that.
func (m *Machine) useEveryLink() {
	members := m.Ranks
	if m.groups.Several() {
		members = m.groups.Sets
	}
	m.channels = max(m.channels, min(mostXGMILinks, plan.DistinctRings(members)))
}

// ringBlocks returns the share of a rank's blocks that a ring of packages has. Seven channels leave some over.
func (m *Machine) ringBlocks() float64 {
	if !m.OverXGMI() || m.GPUs.Blocks < m.channels {
		return 1
	}
	return float64(m.GPUs.Blocks/m.channels*m.channels) / float64(m.GPUs.Blocks)
}
