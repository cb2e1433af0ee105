// Package verify proves that a plan is right: for any number of slices, with equal or per-rank
// counts, and with each rank's call in place or not.
package verify

import (
	"fmt"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/symbolic"
)

// Kind is a class of fault.
type Kind string

// The faults that a plan can have.
const (
	Malformed   Kind = "malformed"
	Deadlock    Kind = "deadlock"
	Race        Kind = "race"
	WrongResult Kind = "wrong result"
)

// Nowhere is the rank, channel or step of a fault that has none.
const Nowhere = -1

// Location is a step of a plan.
type Location struct{ Rank, Channel, Step int }

// Error is the first fault found in a plan. Its text has the words of `shoal plan show`, where a channel is a lane.
type Error struct {
	Location
	Kind    Kind
	Problem string
}

// Report holds what is known of a plan that is right.
type Report struct {
	// RankOrder says that every sum adds the inputs in rank order and rounds once, so that its bits
	// depend on nothing but the inputs. It holds trivially for collectives that only copy.
	RankOrder bool
}

// Plan returns nil if p is right, and otherwise an *Error.
func Plan(p *plan.Plan) error {
	_, err := Inspect(p)
	return err
}

// Inspect is Plan with a report.
func Inspect(p *plan.Plan) (Report, error) {
	call, err := checkShape(p)
	if err != nil {
		return Report{}, err
	}
	for rank, program := range p.Programs {
		if err := checkRaces(call, rank, program); err != nil {
			return Report{}, err
		}
	}
	machine := newMachine(call, p.EqualChunks)
	for index := range p.Programs[0].Channels {
		channel, err := connect(p, index)
		if err != nil {
			return Report{}, err
		}
		if err := channel.checkProgress(); err != nil {
			return Report{}, err
		}
		if err := machine.run(channel); err != nil {
			return Report{}, err
		}
	}
	return machine.checkOutputs()
}

func callOf(p *plan.Plan) symbolic.Call {
	return symbolic.Call{Collective: p.Collective, Ranks: len(p.Programs), Root: p.Root, ChunksPerPart: p.Programs[0].ChunksPerPart}
}

func (l Location) String() string {
	switch {
	case l.Rank == Nowhere:
		return "the plan"
	case l.Channel == Nowhere:
		return fmt.Sprintf("rank %d", l.Rank)
	}
	return fmt.Sprintf("rank %d, lane %d, step %d", l.Rank, l.Channel, l.Step)
}

func (e *Error) Error() string { return fmt.Sprintf("%s: %s: %s", e.Location, e.Kind, e.Problem) }

func (l Location) fault(kind Kind, format string, args ...any) error {
	return &Error{Location: l, Kind: kind, Problem: fmt.Sprintf(format, args...)}
}

func onRank(rank int) Location { return Location{rank, Nowhere, Nowhere} }
