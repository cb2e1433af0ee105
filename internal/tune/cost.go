package tune

import (
	"math/bits"

	"github.com/shoal/shoal/internal/plan"
)

// Costs prices the parts of a collective on one kind of link, in microseconds.
type Costs struct {
	OnGPU bool
	// Start is what a call costs before its first message.
	Start float64
	// Hop is the latency of a message, and Message what each one adds to its rank's work.
	Hop     [plan.NumProtocols]float64
	Message float64
	// BytesPerMicrosecond is what one rank sends; zero for a protocol that is not offered.
	BytesPerMicrosecond [plan.NumProtocols]float64
	// Fused scales the bandwidth term of the fused dda-tree all-reduce; zero if there is none.
	Fused float64
	// Crowded says that the ranks outnumber their processors, so that sharing out a root's work only adds to it.
	Crowded bool
	// Inline replaces the ll protocol's prices for direct collectives whose chunks fit it.
	Inline *InlineCosts
}

// InlineCosts prices the GPU's inline kernels.
type InlineCosts struct {
	MaxChunkBytes            int
	Hop, BytesPerMicrosecond float64
}

// SharedMemory was fitted to `shoal bench` on a 2-core AMD EPYC (Zen 3). There a flagged message still
// costs a line for its header, so the flagged protocols run only on request. Fused was refitted on a
// Skylake Xeon, where two ranks are quicker with dda-flat up to about 24 KiB.
var SharedMemory = Costs{
	Hop:                 [...]float64{plan.LL: 0.3, plan.LL128: 0.25, plan.Simple: 0.2},
	Message:             0.1,
	BytesPerMicrosecond: [...]float64{plan.LL: 800, plan.LL128: 3000, plan.Simple: 8000},
	Fused:               0.9,
}

// PeerGPU was fitted to `shoal bench` on ranks that share one H200.
func PeerGPU(blocks, inlineBytes int, wholeLines bool) Costs {
	costs := Costs{
		OnGPU:               true,
		Start:               2.5,
		Hop:                 [...]float64{plan.LL: 2.4, plan.LL128: 2.4, plan.Simple: 2.9},
		Message:             0.2,
		BytesPerMicrosecond: [...]float64{plan.LL: 90e3, plan.LL128: 105e3, plan.Simple: 10e3 * float64(blocks)},
		Fused:               0.45,
		Inline:              &InlineCosts{MaxChunkBytes: inlineBytes, Hop: 0.7, BytesPerMicrosecond: 130e3},
	}
	for _, protocol := range []plan.Protocol{plan.LL, plan.LL128} {
		costs.BytesPerMicrosecond[protocol] = min(costs.BytesPerMicrosecond[protocol], costs.BytesPerMicrosecond[plan.Simple]/2)
	}
	if !wholeLines {
		costs.BytesPerMicrosecond[plan.LL128] = 0
	}
	return costs
}

// PortableGPU prices the four blocks with which GPUs work when some peers are beyond their reach. Ranks
// without a GPU use it too, so that all choose alike.
var PortableGPU = Costs{
	OnGPU:               true,
	Start:               2.5,
	Hop:                 [...]float64{plan.Simple: 2.9},
	Message:             0.2,
	BytesPerMicrosecond: [...]float64{plan.Simple: 40e3},
}

// effort is what an algorithm asks of its busiest rank.
type effort struct {
	hops, messages int
	// volume is the data that it sends or receives, in parts.
	volume float64
}

func effortOf(c plan.Collective, algorithm plan.Algorithm, ranks int) effort {
	peers, depth := ranks-1, bits.Len(uint(ranks-1))
	share := float64(peers) / float64(ranks)
	oneWay := c == plan.Broadcast || c == plan.Reduce
	switch {
	case algorithm == plan.DDAFlat:
		return effort{1, peers, float64(peers)}
	case algorithm == plan.DDATree && c == plan.Broadcast:
		return effort{2, peers, 1}
	case algorithm == plan.DDATree:
		return effort{2, 2 * peers, 2 * share}
	case algorithm == plan.Tree && oneWay:
		return effort{depth + 1, 2, 1}
	case algorithm == plan.Tree:
		return effort{2 * depth, 4, 2}
	case oneWay:
		return effort{ranks, 1, 1}
	case c == plan.AllGather || c == plan.ReduceScatter:
		return effort{ranks, peers, float64(peers)}
	default:
		return effort{2 * peers, 2 * peers, 2 * share}
	}
}

func (m *Costs) price(c plan.Collective, choice Choice, ranks, partBytes int) float64 {
	e := effortOf(c, choice.Algorithm, ranks)
	start, hop, rate := m.Start, m.Hop[choice.Protocol], m.BytesPerMicrosecond[choice.Protocol]
	sliced := choice.Algorithm == plan.DDATree && (c == plan.AllReduce || c == plan.Barrier)
	flat := choice.Algorithm == plan.DDAFlat && (!c.Rooted() || c == plan.Broadcast)
	switch {
	case m.Crowded && c.Rooted() && choice.Algorithm != plan.DDAFlat:
		e.messages, e.volume = max(e.messages, ranks), e.volume+float64(ranks-1)
	case sliced && choice.Protocol == plan.Simple && m.Fused != 0:
		rate /= m.Fused
	case choice.Protocol != plan.LL || m.Inline == nil:
	case sliced && partBytes <= ranks*m.Inline.MaxChunkBytes, flat && partBytes <= m.Inline.MaxChunkBytes:
		start, hop, rate = 0, m.Inline.Hop, m.Inline.BytesPerMicrosecond
	}
	return start + float64(e.hops)*hop + float64(e.messages)*m.Message + e.volume*float64(partBytes)/rate
}
