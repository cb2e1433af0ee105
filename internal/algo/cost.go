package algo

import (
	"math"

	"github.com/shoal/shoal/internal/plan"
)

// Tier is a kind of link that the cost model prices on its own.
type Tier uint8

// The tiers.
const (
	// Inside is what a rank sends within its host, or its P2P domain.
	Inside Tier = iota
	// BetweenGroups is the busiest link between two groups of a host, such as packages in CPX mode.
	BetweenGroups
	// BetweenHosts is the network, whose adapters a host's ranks share.
	BetweenHosts
	// Adding is data from the network that a rank must add up where it landed.
	Adding
	// InBlock is data that one block of a kernel moves while the next hop waits for it.
	InBlock
	numTiers
)

// Load is what a call asks of one tier.
type Load struct {
	// Hops counts the messages that wait for each other, and Messages all that the ranks along that chain send.
	Hops, Messages int
	// Bytes is the data that passes the busiest place.
	Bytes float64
	// Peers is how many links share that data. Zero stands for all that a rank has.
	Peers int
}

// Work is what a call asks of a machine. Selection takes it from an entry's formula, and the simulator from
// running the plan.
type Work [numTiers]Load

// Link prices one tier under one protocol, in microseconds and bytes a microsecond.
type Link struct {
	// Hop is the latency of a message, and Message what each one adds to its rank's work.
	Hop, Message float64
	// Rate is that of all a rank's links together, and PairRate that of one. Zero is no limit.
	Rate, PairRate float64
}

// Prices is the cost model's figures for one protocol and kernel.
type Prices struct {
	// Start is what a call costs before its first message.
	Start float64
	Links [numTiers]Link
}

// Time returns the microseconds that the work takes.
func (p *Prices) Time(w *Work) float64 {
	time := p.Start
	for tier := range w {
		load, link := &w[tier], &p.Links[tier]
		rate := slower(link.Rate, link.PairRate*float64(load.Peers))
		// The conversions forbid fused multiply-adds, with which ranks on different processors could choose differently.
		time += float64(float64(load.Hops)*link.Hop) + float64(float64(load.Messages)*link.Message) + load.Bytes/rate
	}
	return time
}

// slower returns the lower of two rates, where zero is no limit.
func slower(a, b float64) float64 {
	rate := math.Inf(1)
	if a > 0 {
		rate = a
	}
	if b > 0 {
		rate = min(rate, b)
	}
	return rate
}

// Payload is the share of a GPU's bytes on the wire that are data, by protocol.
var Payload = [plan.NumProtocols]float64{plan.LL: 0.5, plan.LL128: 7.0 / 8, plan.Simple: 1}

// GPUMessage is the microseconds that each message adds to a kernel's step.
const GPUMessage = 0.2
