package health

import (
	"context"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/fault"
)

// noticeableStall is the wait from which a rank counts as held up. Shorter ones are part of any job.
const noticeableStall = time.Second

// Verdict is who is behind a communicator's trouble, wherever in the job that is.
type Verdict struct {
	State   State
	Origins []fault.Culprit
	Detail  string
}

// State orders troubles by how much they explain.
type State int

// The states.
const (
	Healthy State = iota
	// Slowed means that a rank is habitually late.
	Slowed
	// Abandoned means that the communicator has failed, but was aborted on purpose, or the program has gone on.
	Abandoned
	// Deadlocked means that ranks wait, and none of them for a rank that is idle.
	Deadlocked
	// HeldUp means that ranks wait for one that is idle.
	HeldUp
	Failed
)

// Judge follows the trouble that a survey shows to where it starts.
func (m *Monitor) Judge(ctx context.Context, s Survey) Verdict {
	if c := m.worker.Load().cause.Load(); c != nil && !c.deliberate() {
		return Verdict{Failed, withFewCulprits(c.first).Culprits, c.first.Error()}
	}
	if failure := m.fault.Load(); failure != nil {
		return Verdict{Abandoned, withFewCulprits(failure.First()).Culprits, failure.Error()}
	}
	if h := m.findStall(ctx, s.Reports); h != nil {
		if h.ring {
			return Verdict{Deadlocked, h.origins(), h.findings}
		}
		return Verdict{HeldUp, h.origins(), h.findings + ". The wait is in " + h.call}
	}
	if straggler := m.stragglerIn(s.Reports); straggler != nil {
		if t := m.followTrail(ctx, []suspect{*straggler}); len(t.Origins) > 0 {
			return Verdict{Slowed, t.Origins, fault.JoinSome(t.Findings, "; ")}
		}
	}
	return Verdict{}
}

func (m *Monitor) findStall(ctx context.Context, reports Reports) *holdUp {
	waiter := slices.IndexFunc(reports, func(r *Report) bool { return r != nil && r.Stalled >= noticeableStall })
	if waiter < 0 {
		return nil
	}
	if len(reports[waiter].Waits) > 0 {
		return m.explainHoldUp(ctx, reports, waiter, nil)
	}
	return m.explainHoldUp(ctx, reports, waiter, reports.lateToStep(waiter))
}
