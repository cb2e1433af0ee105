package tune

import (
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fpenv"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/quant"
)

// CanCompress reports whether the engines can run the collective compressed between hosts. A rank then talks to one
// on every other host.
func (s *Selector) CanCompress(c plan.Collective) bool { return algo.Of(plan.Rail).Runs(s.Machine, c) }

// PaysToCompress reports whether the model has a call faster, by more than the margin, when it is compressed between
// hosts. It knows that this takes a message for every host, where a tree takes few, but not what coding costs.
func (s *Selector) PaysToCompress(request call.Shape, margin float64) bool {
	defer fpenv.Default().Restore() // or ranks could round a close price differently
	exact, err := s.cheapest(&request)
	if err != nil || exact.File != nil {
		return false
	}
	price := s.price(&request, exact)
	request.CompressBetweenHosts(quant.FP8)
	return margin*s.Price(request) < price
}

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
