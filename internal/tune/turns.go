package tune

import "github.com/shoal/shoal/internal/plan"

// TakingTurns prices processes that take turns on a GPU, where every hop waits for a switch between them.
var TakingTurns = Costs{
	OnGPU:               true,
	Hop:                 [...]float64{plan.Simple: 150},
	Message:             0.2,
	BytesPerMicrosecond: [...]float64{plan.Simple: 25e3},
}
