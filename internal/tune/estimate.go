package tune

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// Estimate returns the microseconds that the cost model predicts for a call. A transfer is priced as a
// broadcast to one rank, and an MSCCL file as dda-flat.
func (r *Router) Estimate(request *call.Shape) (float64, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if request.IsTransfer() {
		return r.Costs.price(plan.Broadcast, Choice{Algorithm: plan.DDAFlat, Protocol: plan.Simple}, 2, request.PartBytes()), nil
	}
	choice, err := r.Choose(request)
	if err != nil {
		return 0, err
	}
	if choice.File != nil {
		choice.Algorithm = plan.DDAFlat
	}
	return r.price(request.Collective, choice, spreadOf(r.Hosts), request.PartBytes()), nil
}
