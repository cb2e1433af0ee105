package algo

import (
	"iter"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// Entry describes one built-in algorithm. Its functions take shapes whose protocol is chosen, and must not allocate.
type Entry struct {
	// Plan names the builders of its plans, and so the collectives that it supports.
	Plan plan.Algorithm
	// RankOrder says that it adds in rank order and rounds once, so that a sum's bits do not depend on its size.
	RankOrder bool
	// AllPairs says that it connects every rank to every other.
	AllPairs bool
	// runs reports whether the machine's engines can run its plan. Nil means always.
	runs func(m *Machine, c plan.Collective) bool
	// competes reports whether the cost model may choose it unasked. Nil means always.
	competes func(m *Machine, c plan.Collective) bool
	// work is what a call asks of the machine's links.
	work func(m *Machine, s call.Shape) Work
	// fused returns the kernel for a call on GPUs that reach each other. Nil leaves every call to the interpreter.
	fused func(m *Machine, s call.Shape) call.Kernel
}

var entries [plan.NumAlgorithms]*Entry

func register(e Entry) { entries[e.Plan] = &e }

// All yields the entries in the order of their numbers, which is also the order of preference at equal prices.
func All() iter.Seq[*Entry] {
	return func(yield func(*Entry) bool) {
		for _, e := range &entries {
			if e != nil && !yield(e) {
				return
			}
		}
	}
}

// Of returns an algorithm's entry, or nil for one that is not built in.
func Of(a plan.Algorithm) *Entry { return entries[a] }

// Supports reports whether the algorithm has a plan for the collective.
func (e *Entry) Supports(c plan.Collective) bool { return plan.Applies(c, e.Plan) }

// Serves reports whether it has a plan for the call. Bundles need equal counts, and RMSNorm needs rank order.
func (e *Entry) Serves(s *call.Shape) bool {
	return e.Supports(s.Collective) && (e.RankOrder || !s.Epilogue.Normalises()) &&
		(s.Form&call.PerRankCounts == 0 || !plan.Bundles(s.Collective, e.Plan))
}

// Runs reports whether its plan for the collective is within the limits of the machine's engines.
func (e *Entry) Runs(m *Machine, c plan.Collective) bool {
	return e.runs == nil || m.Ranks == 1 || e.runs(m, c)
}

// Competes reports whether the cost model may choose it where others are allowed too.
func (e *Entry) Competes(m *Machine, c plan.Collective) bool {
	return e.competes == nil || e.competes(m, c)
}

// Reorders reports whether the algorithm is built in, and adds up the collective's terms out of rank order.
func Reorders(c plan.Collective, a plan.Algorithm) bool {
	return c.Reduces() && Of(a) != nil && !Of(a).RankOrder
}
