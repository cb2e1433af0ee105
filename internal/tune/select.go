// Package tune chooses the plan and the protocol of each call. It uses only facts that all ranks share.
package tune

import (
	"cmp"
	"fmt"
	"log/slog"
	"math"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/fpenv"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/msccl"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tune/rules"
)

// Selector chooses for one engine of one communicator.
type Selector struct {
	Config *config.Config
	Costs  Costs
	Ranks  int
	Files  []*msccl.Algorithm
	Tuning Tuning
	Log    *slog.Logger // takes each new choice; may be nil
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
// Options come first, then the settings, the rule file, MSCCL files, the tuner plugin and the cost model.
// What cannot apply gives way to dda-flat or the simple protocol, which always do.
func (s *Selector) Choose(request *call.Shape) (Choice, error) {
	defer fpenv.Default().Restore() // or ranks could round a close price differently
	if s.breaksOrder(request.Collective, request.Algorithm) {
		return Choice{}, fault.Invalidf("%v does not add in rank order, as SHOAL_DETERMINISTIC asks; use dda-flat "+
			"or dda-tree", request.Algorithm)
	}
	spread, narrowed, rule := spreadOf(s.Hosts), *request, s.rule(request)
	if rule != nil {
		narrowed.Algorithm = cmp.Or(plan.Algorithm(rule.Algorithm), request.Algorithm)
		narrowed.Protocol = cmp.Or(rule.Protocol, request.Protocol)
	}
	choice, byPlugin := s.cheapest(&narrowed, spread), false
	if s.Tuning.plugin != nil && rule == nil && choice.File == nil {
		choice, byPlugin = s.askPlugin(request, choice, spread)
	}
	if s.Log != nil {
		s.logChoice(request, choice, rule, byPlugin)
	}
	return choice, nil
}

func (s *Selector) breaksOrder(c plan.Collective, a plan.Algorithm) bool {
	return s.Config.Deterministic && c.Reduces() && (a == plan.Ring || a == plan.Tree)
}

func (s *Selector) logChoice(request *call.Shape, choice Choice, rule *rules.Rule, byPlugin bool) {
	source := "the cost model"
	switch {
	case request.Algorithm != plan.AnyAlgorithm && request.Protocol != plan.AnyProtocol:
		source = "the call's options"
	case rule != nil:
		source = fmt.Sprintf("%s:%d", s.Tuning.path, rule.Line)
	case choice.File != nil:
		source = choice.File.Path
	case byPlugin:
		source = "the plugin " + s.Tuning.plugin.Name
	}
	s.Log.Info(fmt.Sprintf("%v: %d bytes -> %v/%v", request.Collective, s.ruleBytes(request), choice.Algorithm, choice.Protocol),
		"device", s.device(), "by", source)
}

// cheapest returns an MSCCL file that serves the call, or else the cost model's choice.
func (s *Selector) cheapest(request *call.Shape, spread spread) Choice {
	c, protocols := request.Collective, s.protocols(request)
	if file := s.file(request); file != nil {
		choice := Choice{plan.MSCCL, file.Protocol, file}
		for !protocols[choice.Protocol] {
			choice.Protocol = choice.Protocol%plan.Simple + 1
		}
		return choice
	}

	var best Choice
	lowest := math.Inf(1)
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
	return best
}

func (s *Selector) price(c plan.Collective, choice Choice, spread spread, partBytes int) float64 {
	if spread.spansHosts() {
		return spread.price(&s.Costs, c, choice, s.Channels, partBytes)
	}
	if s.hasGroups() {
		return s.priceInGroups(c, choice, partBytes)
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

// wants reports whether the call's option, or without one the settings, allow an algorithm.
func (s *Selector) wants(request *call.Shape, a plan.Algorithm) bool {
	switch {
	case request.Algorithm != plan.AnyAlgorithm:
		return a == request.Algorithm
	case s.Config.Invariant && request.Collective == plan.AllReduce:
		return s.keepsInvariant(a)
	}
	return s.Config.Algorithms.Allows(request.Collective, a)
}

// keepsInvariant allows only algorithms that give the same bits as each other, at any size. The direct ones would
// send the network a copy for each rank of a host, or need too many connections, where a single tree does not.
func (s *Selector) keepsInvariant(a plan.Algorithm) bool {
	if spread := spreadOf(s.Hosts); spread.spansHosts() && (spread.most > 1 || spread.tooWide()) && !s.Config.Deterministic {
		return a == plan.Tree
	}
	return a == plan.DDAFlat || a == plan.DDATree
}

func (s *Selector) algorithms(request *call.Shape, spread spread) (usable [plan.NumAlgorithms]bool) {
	c := request.Collective
	for a := plan.DDAFlat; a <= plan.Tree; a++ {
		usable[a] = s.wants(request, a) && plan.Applies(c, a)
	}
	direct := usable[plan.DDAFlat] || usable[plan.DDATree]
	switch {
	case direct && c.Reduces() && (s.Config.Deterministic || !spread.spansHosts() && !s.hasGroups()):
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
	if !s.wants(request, plan.MSCCL) || request.Form != 0 || request.Op == reduce.Avg {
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
