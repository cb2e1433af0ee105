package tune

import (
	"testing"

	"github.com/shoal/shoal/internal/plan"
)

func TestCrowdedRootsWorkAlone(t *testing.T) {
	for _, c := range []plan.Collective{plan.Broadcast, plan.Reduce} {
		for _, crowded := range []bool{false, true} {
			costs := SharedMemory
			costs.Crowded = crowded
			price := func(a plan.Algorithm) float64 {
				return costs.price(c, Choice{Algorithm: a, Protocol: plan.Simple}, 8, 1<<20)
			}
			if flat := price(plan.DDAFlat) < min(price(plan.DDATree), price(plan.Ring), price(plan.Tree)); flat != crowded {
				t.Errorf("%v, crowded %v: dda-flat is cheapest: %v", c, crowded, flat)
			}
		}
	}
}
