package algo

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// These were fitted to reduces on 4 and 8 cores of a Sapphire Rapids Xeon.
const (
	// rootReadShare scales the bytes of a one-shot reduce, whose root only reads while all its peers write at once.
	rootReadShare = 0.6
	// twoShotReduceMicroseconds is what a two-shot reduce loses because it needs a task, and no rank can run ahead.
	twoShotReduceMicroseconds = 3
)

// adjustForSharedMemory corrects a plan's work for the way in which the host engine runs it on one host, and returns
// the microseconds to add.
func (m *Machine) adjustForSharedMemory(s call.Shape, work *Work) float64 {
	if m.GPUs != nil || m.Hosts.Several() {
		return 0
	}
	switch {
	case s.Collective == plan.Broadcast && s.Algorithm == plan.DDAFlat && s.Protocol == plan.Simple && m.Ranks >= call.LeastRanksToMulticast:
		*work = Work{Inside: {Hops: 1, Messages: 1, Bytes: parts(s, 1)}} // the root writes its data once
	case s.Collective == plan.Reduce && s.Algorithm == plan.DDAFlat:
		work[Inside].Bytes *= rootReadShare
	case s.Collective == plan.Reduce && s.Algorithm == plan.DDATree:
		return twoShotReduceMicroseconds
	}
	return 0
}
