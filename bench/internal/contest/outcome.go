package contest

import (
	"fmt"

	"github.com/shoal/shoal"
)

// Outcome is what a rank has to say about a request. Fields that do not apply are zero.
type Outcome struct {
	Microseconds        float64
	Wrong, Allocations  int64
	Algorithm, Protocol int64
}

// Chose returns the outcome that reports Shoal's choice.
func Chose(choice shoal.Choice) Outcome {
	return Outcome{Algorithm: int64(choice.Algorithm), Protocol: int64(choice.Protocol)}
}

// Plan names the choice, if there was one.
func (o Outcome) Plan() string {
	if o.Algorithm == 0 {
		return ""
	}
	return fmt.Sprintf("%v/%v", shoal.Algorithm(o.Algorithm), shoal.Protocol(o.Protocol))
}

// Add takes in another rank's outcome: the slowest time, the most allocations and all wrong elements count.
func (o *Outcome) Add(rank Outcome) {
	rank.Microseconds = max(rank.Microseconds, o.Microseconds)
	rank.Allocations = max(rank.Allocations, o.Allocations)
	rank.Wrong += o.Wrong
	*o = rank
}
