package tune

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// Estimate returns the microseconds that the cost model predicts for a call. An MSCCL file is priced as dda-flat.
func (r *Router) Estimate(request *call.Shape) (float64, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if request.IsTransfer() {
		return r.PricePointToPoint(request.PartBytes()), nil
	}
	choice, err := r.Choose(request)
	if err != nil {
		return 0, err
	}
	if choice.File != nil {
		choice.Algorithm = plan.DDAFlat
	}
	return r.Price(choice.of(request)), nil
}
