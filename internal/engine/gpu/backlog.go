package gpu

import (
	"sync/atomic"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/health"
)

// backlog tells the proxy whether a kernel may still need it. It asks the driver nothing, since a call of the driver can
// wait for a kernel that waits for the proxy.
type backlog struct {
	collectives atomic.Uint64
	// unknown is set for good by a launch whose end the flight recorder does not show: a graph's, or a transfer's.
	unknown atomic.Bool
}

func (b *backlog) note(calls []call.Call, captured bool) {
	if transfers, _ := kindsOf(calls); transfers || captured {
		b.unknown.Store(true)
	}
	b.collectives.Add(uint64(len(calls)))
}

// done reports whether all kernels so far are known to have ended.
func (b *backlog) done(recorder *health.FlightRecorder) bool {
	launched := b.collectives.Load()
	last := call.FirstCount + launched
	_, recorded := recorder.Find(last)
	return !b.unknown.Load() && (launched == 0 || recorded && recorder.At(last).Finished != 0)
}
