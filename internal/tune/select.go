// Package tune chooses the plan and the protocol of each call. It uses only facts that all ranks share.
package tune

import (
	"fmt"
	"math"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/msccl"
	"github.com/shoal/shoal/internal/reduce"
)

// Selector chooses for one engine of one communicator.
type Selector struct {
	Config *config.Config
	Costs  Costs
	Ranks  int
	Files  []*msccl.Algorithm
	// Channels, Hosts and Placement are those of every plan.Spec. Costs holds only inside a host.
	Channels  int
	Hosts     []int
	Placement *plan.Placement
}

// Choice is how a call will run.
type Choice struct {
	Algorithm plan.Algorithm
	Protocol  plan.Protocol
	File      *msccl.Algorithm // when the algorithm is MSCCL
}

// Choose takes a shape whose algorithm and protocol are the call's options, if it has any.
//
// An option outranks the settings, which outrank MSCCL files and the cost model. What cannot apply gives
// way to dda-flat or the simple protocol, which always do.
func (s *Selector) Choose(request *call.Shape) (Choice, error) {
	c := request.Collective
	if s.Config.Deterministic && c.Reduces() && (request.Algorithm == plan.Ring || request.Algorithm == plan.Tree) {
		return Choice{}, health.Invalidf("%v does not add in rank order, as SHOAL_DETERMINISTIC asks; use dda-flat "+
			"or dda-tree", request.Algorithm)
	}
	protocols := s.protocols(request)
	if file := s.file(request); file != nil {
		choice := Choice{plan.MSCCL, file.Protocol, file}
		for !protocols[choice.Protocol] {
			choice.Protocol = choice.Protocol%plan.Simple + 1
		}
		return choice, nil
	}

	var best Choice
	lowest, spread := math.Inf(1), spreadOf(s.Hosts)
	if spread.spansHosts() && protocols[plan.Simple] { // the others would only cut frames short
		protocols = [plan.NumProtocols]bool{plan.Simple: true}
	}
	for algorithm, allowed := range s.algorithms(request, spread) {
		for protocol, offered := range protocols {
			if !allowed || !offered {
				continue
			}
			choice := Choice{Algorithm: plan.Algorithm(algorithm), Protocol: plan.Protocol(protocol)}
			if price := s.price(c, choice, spread, pricedBytes(request)); price < lowest {
				best, lowest = choice, price
			}
		}
	}
	return best, nil
}

func (s *Selector) price(c plan.Collective, choice Choice, spread spread, partBytes int) float64 {
	if spread.spansHosts() {
		return spread.price(&s.Costs, c, choice, s.Channels, partBytes)
	}
	return s.Costs.price(c, choice, s.Ranks, partBytes)
}

// pricedBytes assumes large parts for an all-to-all whose counts no rank knows in full.
func pricedBytes(request *call.Shape) int {
	if request.Collective == plan.AllToAll && request.Form&call.PerRankCounts != 0 {
		return 16 << 20
	}
	return request.PartBytes()
}

func (s *Selector) protocols(request *call.Shape) (usable [plan.NumProtocols]bool) {
	found := false
	for p := plan.LL; p <= plan.Simple; p++ {
		wanted := p == request.Protocol ||
			request.Protocol == plan.AnyProtocol && s.Config.Protocols.Allows(request.Collective, p)
		usable[p] = wanted && s.Costs.BytesPerMicrosecond[p] > 0
		found = found || usable[p]
	}
	usable[plan.Simple] = usable[plan.Simple] || !found
	return usable
}

func (s *Selector) algorithms(request *call.Shape, spread spread) (usable [plan.NumAlgorithms]bool) {
	c := request.Collective
	for a := plan.DDAFlat; a <= plan.Tree; a++ {
		wanted := a == request.Algorithm || request.Algorithm == plan.AnyAlgorithm && s.Config.Algorithms.Allows(c, a)
		usable[a] = wanted && plan.Applies(c, a)
	}
	direct := usable[plan.DDAFlat] || usable[plan.DDATree]
	switch {
	case direct && c.Reduces() && (s.Config.Deterministic || !spread.spansHosts()):
		// Where it costs little, sums stay with the algorithms whose bits do not depend on the size.
		usable[plan.Ring], usable[plan.Tree] = false, false
	case usable[plan.Tree] && spread.tooWide():
		usable[plan.DDAFlat], usable[plan.DDATree] = false, false
	}
	usable[plan.DDAFlat] = usable[plan.DDAFlat] || !direct && !usable[plan.Ring] && !usable[plan.Tree]
	return usable
}

// file returns the first MSCCL file that serves the call. Files know nothing of averages, factors or
// per-rank counts.
func (s *Selector) file(request *call.Shape) *msccl.Algorithm {
	c := request.Collective
	wanted := request.Algorithm == plan.MSCCL ||
		request.Algorithm == plan.AnyAlgorithm && s.Config.Algorithms.Allows(c, plan.MSCCL)
	if !wanted || request.Form != 0 || request.Op == reduce.Avg {
		return nil
	}
	for _, file := range s.Files {
		if file.Fits(c, s.Ranks, int(request.Root), request.Count, request.Type.Size()) {
			return file
		}
	}
	return nil
}

// CheckDeterministic returns an error if another setting rules out adding in rank order.
func CheckDeterministic(cfg *config.Config) error {
	if !cfg.Deterministic {
		return nil
	}
	for c := range plan.NumCollectives {
		allowed := func(a plan.Algorithm) bool { return plan.Applies(c, a) && cfg.Algorithms.Allows(c, a) }
		if c.Reduces() && !allowed(plan.DDAFlat) && !allowed(plan.DDATree) && (allowed(plan.Ring) || allowed(plan.Tree)) {
			return fmt.Errorf("SHOAL_DETERMINISTIC needs dda-flat or dda-tree for %v, but %s allows neither; unset one "+
				"of the two", c, cfg.Algorithms.Source)
		}
	}
	return nil
}
