package tune

import (
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tune/plugin"
	"github.com/shoal/shoal/internal/tune/rules"
)

// ruleBytes is a call's size as rules and plugins count it: that of its longer buffer.
func (s *Selector) ruleBytes(request *call.Shape) int {
	shape := priced(*request)
	return shape.PartBytes() * max(request.Collective.Parts(s.Ranks))
}

func (s *Selector) device() rules.Device {
	if s.GPUs != nil {
		return rules.GPU
	}
	return rules.CPU
}

// rule returns the first rule that covers the call and whose choice can run, or nil.
func (s *Selector) rule(request *call.Shape) *rules.Rule {
	for i := range s.Tuning.rules {
		r := &s.Tuning.rules[i]
		if r.Covers(request.Collective, s.ruleBytes(request)) && r.Serves(s.device(), s.Tuning.nodes, s.Ranks) && s.offers(request, r.Choice) {
			return r
		}
	}
	return nil
}

// offers reports whether a choice exists for the call, and neither its options nor the settings forbid it.
func (s *Selector) offers(request *call.Shape, choice rules.Choice) bool {
	c, a := request.Collective, plan.Algorithm(choice.Algorithm)
	switch {
	case !choice.Algorithm.InShoal(), choice.Protocol != plan.AnyProtocol && !s.protocols(request)[choice.Protocol]:
		return false
	case a == plan.AnyAlgorithm:
		return true
	case a == plan.MSCCL:
		return s.file(request) != nil
	}
	if plan.Bundles(c, a) && choice.Protocol != plan.AnyProtocol && choice.Protocol != plan.Simple {
		return false
	}
	return s.wants(request, a) && algo.Of(a).Serves(request) && algo.Of(a).Runs(s.Machine, c) && !s.breaksOrder(c, a)
}

// askPlugin returns the plugin's choice in place of the cost model's, or else the latter. NCCL's table has no
// place for the direct algorithms, so one of those gives way only to an entry that the plugin has made cheaper.
func (s *Selector) askPlugin(request *call.Shape, own Choice) (choice Choice, changed bool) {
	price := func(choice Choice) float32 { return float32(s.price(request, choice)) }
	choiceAt := func(entry int) Choice {
		at := rules.ChoiceAt(entry)
		return Choice{Algorithm: plan.Algorithm(at.Algorithm), Protocol: at.Protocol}
	}
	var before plugin.Table
	for entry := range before {
		before[entry] = plugin.Ignored
		if s.offers(request, rules.ChoiceAt(entry)) && algo.Of(choiceAt(entry).Algorithm).Competes(s.Machine, request.Collective) {
			before[entry] = price(choiceAt(entry))
		}
	}
	after := s.Tuning.plugin.Adjust(request.Collective, s.ruleBytes(request), before)
	best, inTable := -1, own.Algorithm == plan.Ring || own.Algorithm == plan.Tree || own.Algorithm == plan.PAT
	for entry, cost := range after {
		eligible := before[entry] >= 0 && cost >= 0 && (inTable || cost < min(before[entry], price(own)))
		if eligible && (best < 0 || cost < after[best]) {
			best = entry
		}
	}
	if best < 0 || after == before {
		return own, false
	}
	return choiceAt(best), true
}
