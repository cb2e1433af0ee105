// Package tune chooses the plan, the protocol and the kernel of each call. It uses only facts that all ranks share.
package tune

import (
	"cmp"
	"fmt"
	"log/slog"
	"math"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/fpenv"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/msccl"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tune/rules"
)

// Policy is what a communicator's settings and files say about its choices.
type Policy struct {
	Config *config.Config
	Files  []*msccl.Algorithm
	Tuning Tuning
	Log    *slog.Logger // takes each new choice; may be nil
}

// Selector chooses for one engine of one communicator.
type Selector struct {
	Policy
	*algo.Machine
}

// Choice is how a call will run.
type Choice struct {
	Algorithm plan.Algorithm
	Protocol  plan.Protocol
	File      *msccl.Algorithm // when the algorithm is MSCCL
}

// of returns the shape of a request that runs as chosen.
func (c Choice) of(request *call.Shape) call.Shape {
	shape := *request
	shape.Algorithm, shape.Protocol = c.Algorithm, c.Protocol
	return shape
}

// Choose takes a shape whose algorithm and protocol are the call's options, if it has any.
//
// Options come first, then the settings, the rule file, MSCCL files, the tuner plugin and the cost model.
// An algorithm that has no plan for the call gives way, and so does a protocol that cannot run. One whose plan is
// beyond the engines' limits is refused.
func (s *Selector) Choose(request *call.Shape) (Choice, error) {
	defer fpenv.Default().Restore() // or ranks could round a close price differently
	if s.breaksOrder(request.Collective, request.Algorithm) {
		instead := "dda-flat or dda-tree"
		if fixed := s.fixedOrder(request.Collective); fixed != plan.AnyAlgorithm {
			instead = fixed.String()
		}
		return Choice{}, fault.Invalidf("%v does not add in the order that SHOAL_DETERMINISTIC asks for; use %s", request.Algorithm, instead)
	}
	narrowed, rule := *request, s.rule(request)
	if rule != nil {
		narrowed.Algorithm = cmp.Or(plan.Algorithm(rule.Algorithm), request.Algorithm)
		narrowed.Protocol = cmp.Or(rule.Protocol, request.Protocol)
	}
	choice, err := s.cheapest(&narrowed)
	if err != nil {
		return Choice{}, err
	}
	byPlugin := false
	if s.Tuning.plugin != nil && rule == nil && choice.File == nil {
		choice, byPlugin = s.askPlugin(request, choice)
	}
	if s.Log != nil {
		s.logChoice(request, choice, rule, byPlugin)
	}
	return choice, nil
}

func (s *Selector) breaksOrder(c plan.Collective, a plan.Algorithm) bool {
	return s.Config.Deterministic && algo.Reorders(c, a) && a != s.fixedOrder(c)
}

// fixedOrder returns the one algorithm that a deterministic sum has where the ranks are too many for rank order.
func (s *Selector) fixedOrder(c plan.Collective) plan.Algorithm {
	switch {
	case !s.Config.Deterministic || !c.Reduces() || algo.Of(plan.DDAFlat).Runs(s.Machine, c):
		return plan.AnyAlgorithm
	case c == plan.ReduceScatter:
		return plan.Ring
	}
	return plan.Tree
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
	details := []any{"device", s.device(), "by", source}
	if s.GPUs != nil {
		details = append(details, "kernel", s.Kernel(choice.of(request)))
	}
	s.Log.Info(fmt.Sprintf("%v: %d bytes -> %v/%v", request.Collective, s.ruleBytes(request), choice.Algorithm, choice.Protocol), details...)
}

var onlySimple = [plan.NumProtocols]bool{plan.Simple: true}

// cheapest returns an MSCCL file that serves the call, or else the cost model's choice.
func (s *Selector) cheapest(request *call.Shape) (Choice, error) {
	protocols := s.protocols(request)
	if file := s.file(request); file != nil {
		choice := Choice{plan.MSCCL, file.Protocol, file}
		for !protocols[choice.Protocol] {
			choice.Protocol = choice.Protocol%plan.Simple + 1
		}
		return choice, nil
	}
	algorithms, err := s.algorithms(request)
	if err != nil {
		return Choice{}, err
	}

	var best Choice
	lowest := math.Inf(1)
	if s.Hosts.Several() && protocols[plan.Simple] { // the others would only cut frames short
		protocols = onlySimple
	}
	if !s.Volunteers(plan.LL128) && (protocols[plan.LL] || protocols[plan.Simple]) {
		protocols[plan.LL128] = false
	}
	for algorithm, allowed := range algorithms {
		its := protocols
		if plan.Bundles(request.Collective, plan.Algorithm(algorithm)) {
			its = onlySimple
		}
		for protocol, offered := range its {
			if !allowed || !offered {
				continue
			}
			choice := Choice{Algorithm: plan.Algorithm(algorithm), Protocol: plan.Protocol(protocol)}
			if price := s.price(request, choice); price < lowest {
				best, lowest = choice, price
			}
		}
	}
	return best, nil
}

func (s *Selector) price(request *call.Shape, choice Choice) float64 {
	return s.Price(priced(choice.of(request)))
}

// priced assumes large parts for an all-to-all whose counts no rank knows in full.
func priced(shape call.Shape) call.Shape {
	if shape.Collective == plan.AllToAll && shape.Form&call.PerRankCounts != 0 {
		shape.Count = 16 << 20 / shape.Type.Size()
	}
	return shape
}

func (s *Selector) protocols(request *call.Shape) (usable [plan.NumProtocols]bool) {
	found := false
	for p := plan.LL; p <= plan.Simple; p++ {
		wanted := p == request.Protocol ||
			request.Protocol == plan.AnyProtocol && s.Config.Protocols.Allows(request.Collective, p)
		usable[p] = wanted && s.Offers(p)
		found = found || usable[p]
	}
	usable[plan.Simple] = usable[plan.Simple] || !found
	return usable
}

// wants reports whether the call's option, or without one the settings, allow an algorithm.
func (s *Selector) wants(request *call.Shape, a plan.Algorithm) bool {
	switch only := cmp.Or(request.Algorithm, s.fixedOrder(request.Collective)); {
	case only != plan.AnyAlgorithm:
		return a == only
	case s.Config.Invariant && request.Collective == plan.AllReduce:
		return s.keepsInvariant(a)
	}
	return s.Config.Algorithms.Allows(request.Collective, a)
}

// keepsInvariant allows only algorithms that give the same bits as each other, at any size. The direct ones would
// send the network a copy for each rank of a host, or need too many connections, where a single tree does not.
func (s *Selector) keepsInvariant(a plan.Algorithm) bool {
	costly := s.Hosts.Several() && (s.Hosts.Most > 1 || s.Hosts.TooWide())
	if (costly || !algo.Of(plan.DDAFlat).Runs(s.Machine, plan.AllReduce)) && !s.Config.Deterministic {
		return a == plan.Tree
	}
	return algo.Of(a) != nil && algo.Of(a).RankOrder
}

// algorithmSet says which algorithms are in the running.
type algorithmSet [plan.NumAlgorithms]bool

func setOf(has func(e *algo.Entry) bool) (set algorithmSet) {
	for e := range algo.All() {
		set[e.Plan] = has(e)
	}
	return set
}

func (set algorithmSet) empty() bool { return set == algorithmSet{} }

func (set algorithmSet) only(has func(e *algo.Entry) bool) algorithmSet {
	return setOf(func(e *algo.Entry) bool { return set[e.Plan] && has(e) })
}

// preferring leaves the set as it is if none of it has the property.
func (set algorithmSet) preferring(has func(e *algo.Entry) bool) algorithmSet {
	if some := set.only(has); !some.empty() {
		return some
	}
	return set
}

func inRankOrder(e *algo.Entry) bool { return e.RankOrder }

// algorithms returns those that compete on price.
func (s *Selector) algorithms(request *call.Shape) (algorithmSet, error) {
	c := request.Collective
	runs := func(e *algo.Entry) bool { return e.Runs(s.Machine, c) }
	asked := setOf(func(e *algo.Entry) bool { return s.wants(request, e.Plan) })
	usable := asked.only(func(e *algo.Entry) bool { return e.Serves(request) })
	if usable.empty() {
		usable = setOf(func(e *algo.Entry) bool { return e.Serves(request) })
		if request.Algorithm != plan.AnyAlgorithm || !asked.only(inRankOrder).empty() {
			usable = usable.preferring(func(e *algo.Entry) bool { return e.Plan == plan.DDAFlat && runs(e) })
		}
	}
	usable = usable.only(func(e *algo.Entry) bool { return !s.breaksOrder(c, e.Plan) })
	if usable.only(runs).empty() {
		return usable, s.tooWide(request)
	}
	usable = usable.only(runs).preferring(func(e *algo.Entry) bool { return e.Competes(s.Machine, c) })
	if s.OverXGMI() && !s.Tiered() && !s.Config.Invariant { // where RCCL has direct algorithms
		bytes := s.ruleBytes(request)
		usable = usable.preferring(func(e *algo.Entry) bool { return s.Config.DDA.Allows(c, e.Plan, bytes) })
	}
	if c.Reduces() && !s.mayReorder(c) {
		usable = usable.preferring(inRankOrder)
	}
	if s.Hosts.TooWide() || s.OnRails() {
		usable = usable.preferring(func(e *algo.Entry) bool { return !e.AllPairs })
	}
	return usable, nil
}

// tooWide names what has left a call only plans that its engines cannot run.
func (s *Selector) tooWide(request *call.Shape) error {
	c := request.Collective
	limit := fmt.Sprintf("cannot run on these %d ranks, because a rank would talk to too many others at once", s.Ranks)
	if request.Epilogue.Normalises() {
		return fault.Invalidf("%v with RMSNorm %s; make a plain one, and normalise after it", c, limit)
	}
	if request.Algorithm != plan.AnyAlgorithm {
		return fault.Invalidf("%v with %v %s; leave the algorithm to Shoal", c, request.Algorithm, limit)
	}
	return fault.Invalidf("%v with %s %s; unset it, or allow ring and tree too", c, s.Config.Algorithms.Source, limit)
}

// mayReorder reports whether price alone can take a sum out of rank order, so that its bits depend on its size.
// That gains little unless pairs share links. Over PCIe they do, but on one host an all-reduce is promised to
// keep its bits.
func (s *Selector) mayReorder(c plan.Collective) bool {
	return !s.Config.Deterministic && (s.Tiered() || s.OverPCIe() && c != plan.AllReduce && !s.Config.Invariant)
}

// file returns the first MSCCL file that serves the call. Files know nothing of averages, factors or
// per-rank counts.
func (s *Selector) file(request *call.Shape) *msccl.Algorithm {
	c := request.Collective
	if !s.wants(request, plan.MSCCL) || request.Form != 0 || request.Epilogue != 0 || request.Op == reduce.Avg {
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
		var ordered, reordered bool
		for e := range algo.All() {
			if e.Supports(c) && cfg.Algorithms.Allows(c, e.Plan) {
				ordered, reordered = ordered || e.RankOrder, reordered || algo.Reorders(c, e.Plan)
			}
		}
		if reordered && !ordered {
			return fmt.Errorf("SHOAL_DETERMINISTIC needs dda-flat or dda-tree for %v, but %s allows neither; unset one "+
				"of the two", c, cfg.Algorithms.Source)
		}
	}
	return nil
}
