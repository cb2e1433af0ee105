package algo

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// gbps is a gigabyte a second, in bytes a microsecond.
const gbps = 1e3

// Price returns the microseconds that the cost model predicts for a call with a built-in algorithm and a protocol.
func (m *Machine) Price(s call.Shape) float64 {
	kernel := m.Kernel(s)
	if m.matchesTwoShot(&s, kernel) {
		kernel = call.TwoShot
	}
	work, prices := Of(s.Algorithm).work(m, s), m.prices(s.Protocol, kernel, m.GPUs != nil && s.IsDense(m.GPUs.Uses[SharedHost]))
	start := m.adjustForSharedMemory(s, &work)
	return start + prices.Time(&work) + m.followUpPrice(&s, kernel)
}

// matchesTwoShot reports whether another kernel's blocks are as fast as those of the two-shot kernel. The interpreter's are
// where they only send or only receive. An all-reduce in one shot is slower, because it adds every element on every rank.
func (m *Machine) matchesTwoShot(s *call.Shape, kernel call.Kernel) bool {
	oneWay := s.Collective.Rooted() && s.Algorithm == plan.DDAFlat && s.Protocol == plan.Simple
	return m.GPUs != nil && m.GPUs.Only(Fabric) && (oneWay || kernel == call.Exchange && s.Collective != plan.AllReduce)
}

// PricePointToPoint returns the microseconds that the cost model predicts for a send inside a host.
func (m *Machine) PricePointToPoint(bytes int) float64 {
	prices := m.prices(plan.Simple, call.PointToPoint, false)
	return prices.Time(&Work{Inside: {Hops: 1, Messages: 1, Bytes: float64(bytes), Peers: 1}})
}

// Offers reports whether a protocol is safe and can run between all ranks.
func (m *Machine) Offers(p plan.Protocol) bool {
	if p == plan.Simple || m.GPUs == nil {
		return true
	}
	return !m.GPUs.interpretsOnly() && (p != plan.LL128 || m.GPUs.Only(Fabric))
}

func (m *Machine) prices(p plan.Protocol, kernel call.Kernel, dense bool) Prices {
	prices := Prices{Links: [numTiers]Link{
		Inside:        sharedMemory[p],
		BetweenGroups: {Rate: m.groupGBps * gbps},
		BetweenHosts:  m.networkLink(),
		Adding:        {Rate: 4.5 * gbps},
	}}
	if m.GPUs != nil {
		prices.Start, prices.Links[Inside] = m.GPUs.prices(p, kernel, dense)
		prices.Links[InBlock].Rate = m.GPUs.blockRate(call.TwoShot)
	}
	if m.GPUs != nil && (m.Adapters.RDMA || !m.GPUs.HostPeers) {
		prices.Links[Adding].Rate = m.GPUs.blockRate(call.Interpreter) * float64(m.stripes())
	}
	return prices
}

// sharedMemory was fitted to `shoal bench` on a 2-core AMD EPYC (Zen 3). There a flagged message still
// costs a line for its header, so the flagged protocols run only on request.
var sharedMemory = [plan.NumProtocols]Link{
	plan.LL:     {Hop: 0.3, Message: 0.1, Rate: 0.8 * gbps},
	plan.LL128:  {Hop: 0.25, Message: 0.1, Rate: 3 * gbps},
	plan.Simple: {Hop: 0.2, Message: 0.1, Rate: 8 * gbps},
}

// What NVIDIA's kernels reach where no link limits them, fitted to `shoal bench` on ranks that share one H200.
const (
	interpreterStart = 2.5
	interpreterStep  = 1.4
	blockRate        = 10 * gbps
	twoShotBlockRate = blockRate / 0.45
	inlineRate       = 130 * gbps
	denseRate        = 500 * gbps // of the inline kernels without flags
	denseBlockRate   = 12 * gbps  // of each of their blocks, which writes more than twice what it sends
)

var flaggedRate = [plan.NumProtocols]float64{plan.LL: 90 * gbps, plan.LL128: 105 * gbps}

// interpreterShare is how much of a link the interpreter is assumed to fill, since it waits between steps.
const interpreterShare = 0.9

// blockRate returns what one block of a kernel sends under the simple protocol, while it receives as much.
func (g *GPUs) blockRate(kernel call.Kernel) float64 {
	switch {
	case g.CDNA:
		return cdnaBlockRate
	case kernel == call.TwoShot:
		return twoShotBlockRate
	}
	return blockRate
}

// prices takes the slower of the kernel and the links. A flag arrives in half a round trip, and the fence
// of the simple protocol takes a whole one before it.
func (g *GPUs) prices(p plan.Protocol, kernel call.Kernel, dense bool) (start float64, link Link) {
	if g.StreamWaits { // every hop waits for a switch between processes
		return 0, Link{Hop: 150, Message: GPUMessage, Rate: 25 * gbps}
	}
	inline := kernel == call.InlineOneShot || kernel == call.InlineTwoShot || kernel == call.InlineExchange
	if g.CDNA {
		return g.cdnaPrices(p, inline)
	}
	flag, blocks := g.RoundTrip/2, float64(g.Blocks)
	start, hop, rate, share := interpreterStart, interpreterStep+3*flag, blockRate*blocks, interpreterShare
	switch {
	case inline:
		start, hop, rate, share = 0, 0.2+flag, inlineRate, 1
		if dense {
			rate, share = min(denseRate, denseBlockRate*blocks), 1/Payload[p]
		}
	case kernel == call.TwoShot:
		rate, share = twoShotBlockRate*blocks, 1
	case p != plan.Simple:
		hop, rate = 1.9+flag, min(flaggedRate[p], rate/2)
	}
	data := share * Payload[p] * gbps
	return start, Link{Hop: hop, Message: GPUMessage, Rate: slower(rate, g.EgressGBps*data), PairRate: g.PairGBps * data}
}
