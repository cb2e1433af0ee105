package call

import (
	"fmt"

	"github.com/shoal/shoal/internal/plan"
)

// A rank counts each peer's signals apart, by context and index.
const (
	MaxContexts = 8
	MaxSignals  = 64
	Counters    = MaxContexts * MaxSignals
)

// OneSided is a checked put, a signal, or a wait for one counter of one peer. The Shape's Root is the peer, and its Count
// the elements to put or the signals to wait for.
type OneSided struct {
	Shape
	Src Region
	// Window is nil unless the call is a put. Offset counts bytes from the start of the peer's part.
	Window *Window
	Offset int
	// Counter is context*MaxSignals + index.
	Counter int
}

// IsOneSided reports whether the call is a put, a signal or a wait for signals.
func (s *Shape) IsOneSided() bool { return s.Collective >= plan.Put }

// Puts reports whether a one-sided call has a source and a window.
func (s *Shape) Puts() bool { return s.Collective == plan.Put || s.Collective == plan.PutSignal }

// Signals reports whether a one-sided call counts a signal at its peer.
func (s *Shape) Signals() bool { return s.Collective == plan.PutSignal || s.Collective == plan.Signal }

func (s *Shape) describeOneSided() string {
	switch {
	case s.Puts():
		return fmt.Sprintf("%v(%d x %v, to rank %d)", s.Collective, s.Count, s.Type, s.Root)
	case s.Collective == plan.Signal:
		return fmt.Sprintf("%v(to rank %d)", s.Collective, s.Root)
	}
	return fmt.Sprintf("%v(%d from rank %d)", s.Collective, s.Count, s.Root)
}
