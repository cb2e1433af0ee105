package sim

import (
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/plan"
)

// Times in microseconds. The hops are about those of NCCL's own model, under the simple protocol.
const (
	typicalHop        = 3.4
	typicalNetworkHop = 14
)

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

// prices puts the figures in the cost model's terms. chunkRate is the bytes of each chunk that the busiest link
// lets through in a microsecond.
func (f Figures) prices(p plan.Protocol, chunkRate float64) algo.Prices {
	prices := algo.Prices{Start: f.Start}
	prices.Links[algo.Inside] = algo.Link{Hop: f.Inside.hop(p), Message: algo.GPUMessage, Rate: chunkRate * algo.Payload[p]}
	prices.Links[algo.BetweenHosts] = algo.Link{Hop: f.Network.hop(p)}
	return prices
}
