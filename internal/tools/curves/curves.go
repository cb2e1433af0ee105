// Package curves turns the times of candidates over a range of sizes into rules.
package curves

import (
	"fmt"
	"math"
	"slices"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tune/rules"
)

// Default is the candidate that leaves the whole choice to the library.
var Default rules.Choice

// A Set holds what every candidate takes for one collective on one communicator.
type Set struct {
	Collective   plan.Collective
	Nodes, Ranks int // or rules.Any
	Device       rules.Device
	Sizes        []int // ascending
	Curves       []Curve
	// Usual is what the library chooses at each size without rules; nil if that is unknown.
	Usual []rules.Choice
	// Noisy lists the sizes at which the timings varied too much to tell the candidates apart.
	Noisy []int
}

// Doubts reports whether the timings at the size with the given index support no rule. Besides Noisy, that is so where
// a candidate that wins there or at the next size takes far longer for the shorter call of the two.
func (s *Set) Doubts(at int) bool {
	const disturbed = 2
	return slices.Contains(s.Noisy, s.Sizes[at]) || at+1 < len(s.Sizes) && slices.ContainsFunc([]int{at, at + 1}, func(where int) bool {
		best, _ := s.Best(where)
		next := s.Time(best, at+1)
		return next > 0 && s.Time(best, at) > disturbed*next
	})
}

// A Curve has a time for each size of its Set, or 0 where there is none.
type Curve struct {
	Choice       rules.Choice
	Microseconds []float64
}

// Name is what reports call a candidate.
func Name(choice rules.Choice) string {
	if choice == Default {
		return "default"
	}
	return choice.String()
}

// Title says what was timed, such as "allreduce, 8 ranks, 1 node".
func (s *Set) Title() string {
	title := s.Collective.String()
	for i, count := range []int{s.Ranks, s.Nodes} {
		if noun := [...]string{"rank", "node"}[i]; count == 1 {
			title += ", 1 " + noun
		} else if count > 1 {
			title += fmt.Sprintf(", %d %ss", count, noun)
		}
	}
	if s.Device != "" {
		title += ", " + string(s.Device)
	}
	return title
}

// Time returns what a candidate takes at the size with the given index, or 0.
func (s *Set) Time(choice rules.Choice, at int) float64 {
	if i := slices.IndexFunc(s.Curves, func(c Curve) bool { return c.Choice == choice }); i >= 0 {
		return s.Curves[i].Microseconds[at]
	}
	return 0
}

// Best returns the fastest candidate at the size with the given index.
func (s *Set) Best(at int) (choice rules.Choice, microseconds float64) {
	microseconds = math.Inf(1)
	for _, curve := range s.Curves {
		if time := curve.Microseconds[at]; time > 0 && time < microseconds {
			choice, microseconds = curve.Choice, time
		}
	}
	return choice, microseconds
}

// Median returns the middle value, or the lower of the middle two, because noise only ever adds time.
func Median(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[(len(values)-1)/2]
}
