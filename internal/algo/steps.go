package algo

import "github.com/shoal/shoal/internal/call"

// StepPrices takes apart what the cost model charges a kernel under the simple protocol, for a simulation of
// its blocks. Times are in microseconds.
type StepPrices struct {
	// Start is what a call costs, Step what each step does, and Message what each message that it sends adds.
	Start, Step, Message float64
	// Fence holds a block that has sent something. A flag then takes Flag inside a host, or Flight across the network.
	Fence, Flag, Flight float64
	// BlockRate is the bytes that a block sends in a microsecond, while it receives as many.
	BlockRate float64
}

// StepPrices needs a machine with GPUs.
func (m *Machine) StepPrices(kernel call.Kernel) StepPrices {
	trip, start, step := m.GPUs.RoundTrip, interpreterStart, interpreterStep
	if m.GPUs.CDNA {
		start, step = cdnaStart, cdnaStep
	}
	return StepPrices{
		Start: start, Step: step, Message: GPUMessage, BlockRate: m.GPUs.blockRate(kernel),
		Fence: trip, Flag: trip / 2, Flight: m.networkLink().Hop - step - trip,
	}
}
