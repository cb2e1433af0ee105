package curves

import (
	"math"
	"math/bits"
	"slices"

	"github.com/shoal/shoal/internal/tune/rules"
)

const (
	// A change of candidate has to save this much, summed over the sizes, if the tolerance does not force it.
	changePenalty = 0.15
	// A candidate has to beat the library's usual choice by this much to replace it.
	unusualPenalty = 0.02
	// Latency is flat up to about here, so a rule that holds at such a size holds from 0.
	flatBytes = 1 << 10
)

// Pick returns a candidate for each size that takes at most 1+tolerance times as long as the best.
// Among those it avoids changes from size to size, which mostly follow noise.
func (s *Set) Pick(tolerance float64) []rules.Choice {
	// cost[at][i] is the least for all sizes up to at, with candidate i there.
	cost, previous := make([][]float64, len(s.Sizes)), make([][]int, len(s.Sizes))
	for at := range s.Sizes {
		for i, curve := range s.Curves {
			before, from := 0.0, i
			if at > 0 {
				if cheapest := lowest(cost[at-1]); cost[at-1][cheapest]+changePenalty < cost[at-1][i] {
					before, from = changePenalty, cheapest
				}
				before += cost[at-1][from]
			}
			cost[at], previous[at] = append(cost[at], before+s.loss(curve, at, tolerance)), append(previous[at], from)
		}
	}
	picks := make([]rules.Choice, len(s.Sizes))
	for at, i := len(picks)-1, lowest(cost[len(picks)-1]); at >= 0; at, i = at-1, previous[at][i] {
		picks[at] = s.Curves[i].Choice
	}
	return picks
}

func lowest(values []float64) int { return slices.Index(values, slices.Min(values)) }

func (s *Set) loss(curve Curve, at int, tolerance float64) float64 {
	_, best := s.Best(at)
	loss := curve.Microseconds[at]/best - 1
	switch {
	case loss < 0 || loss > tolerance:
		return math.Inf(1)
	case curve.Choice == Default || s.Usual != nil && curve.Choice == s.Usual[at]:
		return loss
	}
	return loss + unusualPenalty
}

// Rules turns picks into rules. Sizes beyond the largest measured, those that go to Default and those in doubt get none.
func (s *Set) Rules(picks []rules.Choice) (all []rules.Rule) {
	picks = slices.Clone(picks)
	for at := range picks {
		if s.Doubts(at) {
			picks[at] = Default
		}
	}
	from := s.Sizes[0]
	if from <= flatBytes {
		from = 0
	}
	for at, pick := range picks {
		to := s.Sizes[at]
		if at+1 < len(picks) {
			if picks[at+1] == pick {
				continue
			}
			to = s.crossing(at, pick, picks[at+1])
		}
		if pick != Default {
			all = append(all, rules.Rule{
				Collective: s.Collective, MinBytes: from, MaxBytes: to, Choice: pick, Channels: rules.Any,
				Nodes: s.Nodes, Ranks: s.Ranks, PipeOps: rules.Any, Registered: rules.Any, Device: s.Device,
			})
		}
		from = to + 1
	}
	return all
}

// crossing returns the last size for the candidate below, from a measured size to just short of the next.
// Time grows about linearly with size, so it is where the two straight lines meet, rounded to four bits.
func (s *Set) crossing(at int, below, above rules.Choice) int {
	low, high := s.Sizes[at], s.Sizes[at+1]
	if s.Doubts(at) {
		return high - 1
	}
	if s.Time(below, at+1) == 0 || s.Doubts(at+1) {
		return low
	}
	if s.Time(above, at) == 0 {
		return high - 1
	}
	lead, lag := s.Time(above, at)-s.Time(below, at), s.Time(below, at+1)-s.Time(above, at+1)
	if lead <= 0 {
		return low
	}
	size := low + int(float64(high-low)*lead/(lead+max(lag, 0)))
	dropped := max(0, bits.Len(uint(size))-4)
	return min(max(size>>dropped<<dropped, low), high-1)
}
