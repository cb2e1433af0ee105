package algo

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// multicastsBroadcast reports whether the root writes its data once, in shared memory, for all the other ranks to read.
func (m *Machine) multicastsBroadcast(s call.Shape) bool {
	return m.GPUs == nil && !m.Hosts.Several() && m.Ranks >= call.LeastRanksToMulticast &&
		s.Collective == plan.Broadcast && s.Algorithm == plan.DDAFlat && s.Protocol == plan.Simple
}
