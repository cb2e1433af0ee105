package verify

import (
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/symbolic"
)

// A machine runs a plan on one slice of symbolic data.
//
// It keeps input and output apart, and refuses to read an input chunk that an in-place call would
// have overwritten by then. A plan that passes therefore computes the same in both placements.
type machine struct {
	call        symbolic.Call
	equalChunks bool
	outputs     map[chunk]written
	scratch     map[chunk]*symbolic.Value
}

type chunk struct{ rank, index int }

type written struct {
	value *symbolic.Value
	at    Location
}

func newMachine(call symbolic.Call, equalChunks bool) *machine {
	return &machine{call, equalChunks, map[chunk]written{}, map[chunk]*symbolic.Value{}}
}

func (m *machine) run(l *channel) error {
	clear(m.scratch)
	for _, step := range l.sliceOrder() {
		for _, move := range l.steps[step].Moves {
			if err := m.move(l, step, move); err != nil {
				return l.steps[step].at.fault(WrongResult, "move %q: %v", move, err)
			}
		}
	}
	return nil
}

func (m *machine) move(l *channel, step int, move plan.Move) error {
	operands := make([]*symbolic.Value, len(move.From))
	for i, ref := range move.From {
		var err error
		if operands[i], err = m.read(l, step, ref); err != nil {
			return err
		}
	}
	result, err := m.call.Reduce(operands, move.Final)
	if err != nil {
		return err
	}
	for _, ref := range move.To {
		if err := m.write(l, step, ref, result); err != nil {
			return err
		}
	}
	return nil
}

func (m *machine) read(l *channel, step int, ref plan.Ref) (*symbolic.Value, error) {
	rank := l.steps[step].at.Rank
	var value *symbolic.Value
	switch ref.Place {
	case plan.Input:
		return m.readInput(rank, ref)
	case plan.Output:
		value = m.outputs[chunk{rank, ref.Index}].value
	case plan.Scratch:
		value = m.scratch[chunk{rank, ref.Index}]
	case plan.Wire:
		k := l.link(ref.Index, rank)
		i, _ := slices.BinarySearch(k.receives, step)
		value, k.messages[i] = k.messages[i][0], k.messages[i][1:]
	}
	if value == nil {
		return nil, fmt.Errorf("it reads %s before anything is written there", ref)
	}
	return value, nil
}

func (m *machine) readInput(rank int, ref plan.Ref) (*symbolic.Value, error) {
	value := symbolic.Input(rank, ref.Index)
	alias := m.call.InPlace(rank, ref)
	over, ok := m.outputs[chunk{rank, alias.Index}]
	// Copying a chunk onto itself changes nothing, unless a pre-multiplied sum has scaled it.
	if alias != ref && ok && (m.call.Collective.Reduces() || !over.value.SameBits(value)) {
		return nil, fmt.Errorf("in place, step %d has already overwritten %s", over.at.Step, ref)
	}
	return value, nil
}

func (m *machine) write(l *channel, step int, ref plan.Ref, value *symbolic.Value) error {
	at := l.steps[step].at
	switch ref.Place {
	case plan.Wire:
		k := l.link(at.Rank, ref.Index)
		i, _ := slices.BinarySearch(k.sends, step)
		k.messages[i] = append(k.messages[i], value)
	case plan.Scratch:
		m.scratch[chunk{at.Rank, ref.Index}] = value
	default:
		m.outputs[chunk{at.Rank, ref.Index}] = written{value, at}
		// Data that stays in its own chunks has one length in every move, so both ends of a message
		// agree on its length and on when to skip it.
		if !m.equalChunks {
			return m.call.Belongs(value, at.Rank, ref.Index)
		}
	}
	return nil
}

func (m *machine) checkOutputs() (Report, error) {
	report := Report{RankOrder: true}
	for rank := range m.call.Ranks {
		if !m.call.Has(rank, plan.Output) {
			continue
		}
		for index := range m.call.Chunks(plan.Output) {
			output, ok := m.outputs[chunk{rank, index}]
			if !ok {
				output.at = onRank(rank)
			}
			if err := m.checkOutput(output.value, rank, index); err != nil {
				return Report{}, output.at.fault(WrongResult, "%v", err)
			}
			report.RankOrder = report.RankOrder && output.value.InRankOrder()
		}
	}
	return report, nil
}

func (m *machine) checkOutput(value *symbolic.Value, rank, index int) error {
	if err := m.call.Delivered(value, rank, index); err != nil {
		return err
	}
	if m.call.Collective.Reduces() && !value.Divided {
		return fmt.Errorf("output chunk %d comes from no final move, so an average would not be divided", index)
	}
	if m.call.Collective == plan.AllReduce && !value.SameBits(m.outputs[chunk{0, index}].value) {
		return fmt.Errorf("output chunk %d is added up in another order than on rank 0, so their bits may differ", index)
	}
	return nil
}
