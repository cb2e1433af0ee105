package verify

import (
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/symbolic"
)

// An access is one move's use of a chunk.
type access struct {
	Location
	move int
	ref  plan.Ref
}

// history holds the earlier accesses to a chunk that a new one could race with, if any does.
type history struct {
	firstRead *access // in the lowest channel that reads
	stepRead  *access // the first in the latest step that reads
	lastWrite *access
}

// checkRaces looks for a write that nothing orders with another use of the chunk. It assumes an
// in-place call, which has every race that an out-of-place one has.
//
// Two slices cannot race: they are disjoint in input and output, a channel with scratch finishes one slice
// before the next, and the machine refuses to read scratch that the same slice has not written.
func checkRaces(call symbolic.Call, rank int, program *plan.Program) error {
	type memory struct {
		ref     plan.Ref
		channel int // for scratch, which each channel has to itself
	}
	histories := map[memory]*history{}
	record := func(a access, refs []plan.Ref, writes bool) error {
		for _, ref := range refs {
			if ref.Place == plan.Wire {
				continue
			}
			key := memory{ref: call.InPlace(rank, ref)}
			if ref.Place == plan.Scratch {
				key.channel = a.Channel
			}
			if histories[key] == nil {
				histories[key] = &history{}
			}
			if err := histories[key].add(&access{a.Location, a.move, ref}, writes); err != nil {
				return err
			}
		}
		return nil
	}
	for index, channel := range program.Channels {
		for i, step := range channel {
			for j, move := range step.Moves {
				a := access{Location: Location{rank, index, i}, move: j}
				if err := record(a, move.From, false); err != nil {
					return err
				}
				if err := record(a, move.To, true); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (h *history) add(a *access, writes bool) error {
	rivals := []*access{h.lastWrite, h.firstRead, h.stepRead}
	if !writes {
		rivals = rivals[:1]
	}
	for _, rival := range rivals {
		if err := a.racesWith(rival); err != nil {
			return err
		}
	}
	switch {
	case writes:
		h.lastWrite = a
	case h.firstRead == nil:
		h.firstRead, h.stepRead = a, a
	case h.stepRead.Location != a.Location:
		h.stepRead = a
	}
	return nil
}

func (a *access) racesWith(rival *access) error {
	if rival == nil {
		return nil
	}
	chunk := a.ref.String()
	if rival.ref != a.ref {
		chunk += ", which in place is " + rival.ref.String() + ","
	}
	switch {
	case rival.Channel != a.Channel:
		return a.fault(Race, "it shares %s with lane %d, step %d, and one of them writes it", chunk, rival.Channel, rival.Step)
	case rival.Step == a.Step && rival.move != a.move:
		return a.fault(Race, "moves %d and %d share %s and one of them writes it", rival.move, a.move, chunk)
	}
	return nil
}
