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
	// Scales says that its hops and connections grow only with the logarithm of the hosts.
	Scales bool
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

// Reorders reports whether the algorithm is built in, and adds up the collective's terms out of rank order.
func Reorders(c plan.Collective, a plan.Algorithm) bool {
	return c.Reduces() && Of(a) != nil && !Of(a).RankOrder
}
