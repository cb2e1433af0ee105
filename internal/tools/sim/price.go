package sim

import (
	"math"

	"github.com/shoal/shoal/internal/plan"
)

// Times in microseconds. The hops are about those of NCCL's own model, under the simple protocol.
const (
	typicalHop        = 3.4
	typicalNetworkHop = 14
	// messageTime is what each message adds to its step, as in Shoal's selection.
	messageTime = 0.2
)

// pieceBytes is how much of a chunk all the blocks of a lane move at once.
const pieceBytes = 256 << 10

// wireBytes is what each protocol sends for a byte of data.
var wireBytes = [plan.NumProtocols]float64{plan.LL: 2, plan.LL128: 8.0 / 7, plan.Simple: 1}

// Figures is what neither a plan nor a topology says. Times are in microseconds.
type Figures struct {
	Start   float64 `json:"start_us"`
	Inside  Tier    `json:"inside_host"`
	Network Tier    `json:"between_hosts"`
}

// Tier holds the figures of one kind of link. A hop under ll128 takes the mean of the other two.
type Tier struct {
	LLHop     float64 `json:"ll_hop_us"`
	SimpleHop float64 `json:"simple_hop_us"`
	// Efficiency is the share of their planning figures that the links reach.
	Efficiency float64 `json:"efficiency"`
}

// Typical holds the figures that count until a log has replaced them.
var Typical = Figures{Start: 8, Inside: Tier{0.6, typicalHop, 1}, Network: Tier{5, typicalNetworkHop, 1}}

func (t Tier) hop(p plan.Protocol) float64 {
	return [...]float64{plan.LL: t.LLHop, plan.LL128: (t.LLHop + t.SimpleHop) / 2, plan.Simple: t.SimpleHop}[p]
}

// Prediction is the time of one call.
type Prediction struct {
	Microseconds float64
	Protocol     plan.Protocol
}

// Predict prices a call whose larger buffer has so many bytes. AnyProtocol takes the quickest.
//
// The first piece pays for the longest chain of hops and for its passage through the queues. The others follow
// at the pace of the busiest link.
func (p *Profile) Predict(f Figures, protocol plan.Protocol, bytes int) Prediction {
	input, output := p.collective.Parts(p.ranks)
	chunk := float64(bytes) / float64(max(input, output)*p.slices)
	first, transfer := min(chunk, pieceBytes), 0.0
	if pace := p.limit(f).time; pace > 0 {
		transfer = (first*p.passage/p.limit(Typical).time + chunk - first) * pace / 1e3
	}
	best := Prediction{Microseconds: math.Inf(1)}
	for candidate := plan.LL; candidate <= plan.Simple; candidate++ {
		time := f.Start + float64(p.chain.hops)*f.Inside.hop(candidate) + float64(p.chain.networkHops)*f.Network.hop(candidate) +
			float64(p.chain.messages)*messageTime + transfer*wireBytes[candidate]
		if (protocol == candidate || protocol == plan.AnyProtocol) && time < best.Microseconds {
			best = Prediction{time, candidate}
		}
	}
	return best
}

// limit returns the link that sets the pace of large calls.
func (p *Profile) limit(f Figures) (busiest occupation) {
	for t, efficiency := range [tiers]float64{insideHost: f.Inside.Efficiency, betweenHosts: f.Network.Efficiency, inRank: 1} {
		if time := p.busiest[t].time / efficiency; time > busiest.time {
			busiest = occupation{p.busiest[t].link, time}
		}
	}
	return busiest
}
