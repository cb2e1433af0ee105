package rank

import "time"

// announce logs how the rank was put together.
func (r *Rank) announce(took time.Duration) {
	r.config.Logger().Info("joined", "rank", r.Group.Rank(), "ranks", r.Group.Size(), "took", took)
}
