package verify

import (
	"errors"
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/symbolic"
)

// checkShape checks the rules of the format, on which the other checks rely.
func checkShape(p *plan.Plan) (symbolic.Call, error) {
	whole := onRank(Nowhere)
	switch {
	case len(p.Programs) == 0 || slices.Contains(p.Programs, nil):
		return symbolic.Call{}, whole.fault(Malformed, "every rank needs a program")
	case p.Collective >= plan.Barrier:
		return symbolic.Call{}, whole.fault(Malformed, "%s has no plan of its own", p.Collective)
	case p.Root < 0 || p.Root >= len(p.Programs):
		return symbolic.Call{}, whole.fault(Malformed, "root %d is not one of the %d ranks", p.Root, len(p.Programs))
	case p.Programs[0].ChunksPerPart < 1 || p.Programs[0].Scratch < 0:
		return symbolic.Call{}, whole.fault(Malformed, "it needs at least 1 slice and at least 0 scratch chunks")
	case p.Programs[0].Bundle > 0 && (!p.EqualChunks || p.Programs[0].ChunksPerPart != 1):
		return symbolic.Call{}, whole.fault(Malformed, "the chunks of a bundle must be equal, and whole parts")
	}
	call, first := callOf(p), p.Programs[0]
	for rank, program := range p.Programs {
		if program.ChunksPerPart != first.ChunksPerPart || program.Scratch != first.Scratch || program.Bundle != first.Bundle ||
			len(program.Channels) != len(first.Channels) {
			return call, onRank(rank).fault(Malformed, "its slices, scratch, bundles and lanes must number the same as rank 0's")
		}
		s := shape{call: call, plan: p, rank: rank, reading: make([]use, call.Ranks), writing: make([]use, call.Ranks)}
		for index, channel := range program.Channels {
			s.lagged = channel.MaxLag() > 0
			for i, step := range channel {
				if err := s.checkStep(step); err != nil {
					return call, Location{rank, index, i}.fault(Malformed, "%v", err)
				}
			}
		}
	}
	return call, nil
}

// shape checks the steps of one rank.
type shape struct {
	call   symbolic.Call
	plan   *plan.Plan
	rank   int
	lagged bool // whether the current channel has a lag
	steps  int  // seen so far

	reading, writing []use // by peer
}

// use is the value of steps when a link was last used, and how often that step used it.
type use struct{ step, chunks int }

func (s *shape) checkStep(step plan.Step) error {
	s.steps++
	if step.Lag < 0 {
		return fmt.Errorf("its lag of %d is negative", step.Lag)
	}
	for _, move := range step.Moves {
		if err := s.checkMove(move); err != nil {
			return fmt.Errorf("move %q: %w", move, err)
		}
	}
	return nil
}

func (s *shape) checkMove(move plan.Move) error {
	if len(move.From) == 0 || len(move.To) == 0 {
		return errors.New("it needs a source and a target")
	}
	for _, ref := range move.From {
		if err := s.checkRef(ref, s.reading); err != nil {
			return err
		}
	}
	stores := 0
	for _, ref := range move.To {
		if err := s.checkRef(ref, s.writing); err != nil {
			return err
		}
		if ref.Place != plan.Wire {
			stores++
		}
		if ref.Place == plan.Input || stores > 1 {
			return errors.New("besides links, it may write only one output or scratch chunk")
		}
	}
	extent := move.Extent()
	if !s.plan.EqualChunks && !slices.Contains(move.From, extent) && !slices.Contains(move.To, extent) {
		return errors.New("it has no length, as it touches neither input nor output and chunks may differ")
	}
	return nil
}

func (s *shape) checkRef(ref plan.Ref, lastUsed []use) error {
	var size int
	switch ref.Place {
	case plan.Input, plan.Output:
		if s.call.Has(s.rank, ref.Place) {
			size = s.call.Chunks(ref.Place)
		}
	case plan.Scratch:
		size = s.plan.Programs[s.rank].Scratch
	case plan.Wire:
		size = s.call.Ranks
	}
	switch {
	case ref.Index < 0 || ref.Index >= size:
		return fmt.Errorf("%s does not exist on this rank", ref)
	case ref.Place == plan.Scratch && s.lagged:
		return errors.New("it uses scratch in a lane with lags, where pieces would overwrite each other")
	case ref.Place != plan.Wire:
		return nil
	case ref.Index == s.rank:
		return errors.New("a rank has no link to itself")
	case lastUsed[ref.Index].step != s.steps:
		lastUsed[ref.Index] = use{s.steps, 1}
		return nil
	}
	switch bundle := s.plan.Programs[s.rank].Bundle; {
	case bundle == 0:
		return fmt.Errorf("the step uses its link with %s twice in one direction", ref)
	case lastUsed[ref.Index].chunks >= bundle:
		return fmt.Errorf("the step's message with %s has more than the %d chunks of a bundle", ref, bundle)
	}
	lastUsed[ref.Index].chunks++
	return nil
}
