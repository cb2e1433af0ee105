package sim

import (
	"math"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/plan"
)

// Prediction is the time of one call.
type Prediction struct {
	Microseconds float64
	Protocol     plan.Protocol
}

// Predict has the cost model price a call whose larger buffer has so many bytes. AnyProtocol takes the quickest.
func (p *Profile) Predict(f Figures, protocol plan.Protocol, bytes int) Prediction {
	chunkRate := 1e3 / p.limit(f).time
	best := Prediction{Microseconds: math.Inf(1)}
	for candidate := plan.LL; candidate <= plan.Simple; candidate++ {
		prices, work := f.prices(candidate, chunkRate), p.work(bytes, candidate)
		if time := prices.Time(&work); (protocol == candidate || protocol == plan.AnyProtocol) && time < best.Microseconds {
			best = Prediction{time, candidate}
		}
	}
	return best
}

// work counts the bytes of one chunk. Its first slice weighs more, because it must pass all the queues before
// the others can follow at the pace of the busiest link.
func (p *Profile) work(bytes int, protocol plan.Protocol) algo.Work {
	w := p.chain.work()
	if pace := p.limit(Typical).time; pace > 0 {
		chunk := float64(bytes) / float64(max(p.collective.Parts(p.ranks))*p.chunksPerPart)
		first := min(chunk, p.sliceBytes[protocol])
		w[algo.Inside].Bytes = first*p.passage/pace + chunk - first
	}
	return w
}

func (c chain) work() algo.Work {
	return algo.Work{algo.Inside: {Hops: int(c.hops), Messages: int(c.messages)}, algo.BetweenHosts: {Hops: int(c.networkHops)}}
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
