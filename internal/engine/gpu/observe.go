package gpu

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
)

// These methods read only pinned memory. A driver call could block behind the kernel that is stuck.

// Observe implements health.Engine.
func (e *Engine) Observe(waits []health.Wait) ([]health.Wait, uint64, error) {
	s := e.status
	switch s.Trouble.Load() {
	case kernels.WrongSignature:
		wait := e.describeWait(int(s.Activity), int(s.Peer), s.Call)
		wait.Got, wait.Want = s.Got, s.Want
		waits = append(waits, wait)
	case kernels.OverlappingCalls:
		return waits, 0, fault.Invalidf("two kernels of one communicator ran at once; replay a graph on the " +
			"stream that the communicator's other calls use, or order the streams with an event")
	case kernels.BadLayout:
		return waits, 0, fault.Invalidf("the %s for rank %d, a count of %d at offset %d, does not fit a buffer of "+
			"%d elements", [...]string{"part to send", "part to receive"}[s.Activity], s.Peer, int64(s.Got), int64(s.Want), s.Call)
	case kernels.BadRouting:
		return waits, 0, call.ExpertError(int(s.Activity), int64(s.Call), int64(s.Got), int64(s.Want))
	case kernels.UnequalOwnParts:
		return waits, 0, fault.Invalidf("the rank sends itself %d elements but receives %d; make them equal", s.Got, s.Want)
	}
	for activity := range kernels.InWait + 1 {
		for place := range kernels.MaxMembers {
			waiting := &s.Waiting[activity*kernels.MaxMembers+place]
			if present := waiting.Present.Load(); present != 0 {
				wait := e.describeWait(activity, int(present)-1, waiting.Call.Load())
				wait.Progress, wait.HasDeadline = waiting.Progress.Load(), e.deadlines.Load() > 0
				waits = append(waits, wait)
				if activity == kernels.InCollective {
					e.waryCalls.Store(waryCalls)
				}
			}
		}
	}
	if r := e.remote.Load(); r != nil {
		waits = r.AppendWaits(waits, e.deadlines.Load() > 0)
	}
	var err error
	if m := e.meetings.Load(); m != nil {
		waits, err = m.observe(waits)
	}
	return waits, s.Recorder.Digest(), err
}

// describeWait takes a collective's number, a transfer's signature, or a number of signals.
func (e *Engine) describeWait(activity, peer int, which uint64) health.Wait {
	if activity == kernels.InCollective {
		shape, _ := e.status.Recorder.Find(which)
		return health.Wait{Track: health.DeviceCollectives, Number: which, Shape: shape, Peer: peer}
	}
	shape := call.TransferShape(which)
	switch shape.Collective = plan.Recv; activity {
	case kernels.InSend:
		shape.Collective = plan.Send
	case kernels.InWait:
		shape = call.Shape{Collective: plan.WaitSignal, Count: int(which)}
	}
	shape.Root = int32(peer)
	return health.Wait{Track: health.DeviceTransfers, Shape: shape.Pack(), Peer: peer}
}

// Recent implements health.Engine.
func (e *Engine) Recent(calls *health.Calls) {
	calls[health.DeviceCollectives] = e.status.Recorder.RecentInto(calls[health.DeviceCollectives])
	e.transfers.Lock()
	defer e.transfers.Unlock()
	calls[health.DeviceTransfers] = e.transfers.recorder.RecentInto(calls[health.DeviceTransfers])
}

// Halt implements health.Engine.
func (e *Engine) Halt() {
	e.status.Abort.Store(1)
	if m := e.meetings.Load(); m != nil {
		m.release()
	}
	if e.streamWaits != nil {
		e.streamWaits.release()
	}
}
