package sim

import (
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tools/curves"
	"github.com/shoal/shoal/internal/tune/rules"
)

// Curves predicts every built-in plan of a collective under every protocol, for shoal tune.
func (c *Cluster) Curves(collective plan.Collective, sizes []int) (curves.Set, error) {
	set := curves.Set{Collective: collective, Nodes: c.Hosts, Ranks: c.Ranks(), Device: rules.GPU, Sizes: sizes}
	for _, algorithm := range Algorithms(collective) {
		profile, err := c.Profile(c.Spec(collective, algorithm, DefaultChannels))
		if err != nil {
			return set, err
		}
		for protocol := plan.LL; protocol <= plan.Simple; protocol++ {
			curve := curves.Curve{Choice: rules.Choice{Algorithm: rules.Algorithm(algorithm), Protocol: protocol}}
			for _, bytes := range sizes {
				curve.Microseconds = append(curve.Microseconds, profile.Predict(Typical, protocol, bytes).Microseconds)
			}
			set.Curves = append(set.Curves, curve)
		}
	}
	return set, nil
}

// Algorithms lists those that have a plan of their own for a collective.
func Algorithms(collective plan.Collective) (all []plan.Algorithm) {
	for algorithm := plan.AnyAlgorithm + 1; algorithm < plan.NumAlgorithms; algorithm++ {
		if algorithm == plan.DDAFlat || plan.Applies(collective, algorithm) {
			all = append(all, algorithm)
		}
	}
	return all
}
