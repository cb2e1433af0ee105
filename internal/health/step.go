package health

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/lateness"
)

// stepInquiry is how often a rank that waits in a step looks at the next rank.
const stepInquiry = 300 * time.Millisecond

// Step is a call that a rank makes outside the engines, such as Split.
type Step struct {
	Name string // empty between steps
	// Number counts the steps that all ranks must make, up to this one. Shrink is none of those.
	Number uint64
	// Settled says that the rank has no collective queued that its GPU has yet to start.
	Settled bool `json:",omitempty"`
	// Shrinks counts the rank's calls of Shrink, and Excluded is the sorted list of the one that it is in.
	Shrinks  uint64 `json:",omitempty"`
	Excluded []int  `json:",omitempty"`
}

func (s *Step) needs(rank int) bool {
	_, excluded := slices.BinarySearch(s.Excluded, rank)
	return !excluded
}

// joins reports whether two ranks are in the same step.
func (s *Step) joins(other *Step) bool {
	return s.Name == other.Name && slices.Equal(s.Excluded, other.Excluded) && (s.Name == shrink || s.Number == other.Number)
}

// passes reports whether s is a step that all ranks must make, and that the other rank has not reached.
func (s *Step) passes(other *Step) bool {
	return s.Name != "" && s.Name != shrink && s.Number > other.Number
}

// EnterStep says that the rank is in a step that every rank must make, until leave is called. If another rank waits
// in a collective instead, the communicator fails. The function settled tells what Step.Settled does.
func (m *Monitor) EnterStep(name string, settled func() bool) (leave func()) {
	m.changeStep(func(s *Step) { s.Name, s.Number = name, s.Number+1 })
	return m.watchStep(func(ctx context.Context, next int) (answered bool) {
		if settled() {
			m.changeStep(func(s *Step) { s.Settled = true })
		}
		reports := m.collect(ctx, next)
		if found := findDispute(reports); found != nil {
			m.fail(m.settle(found), true)
		}
		return reports[next] != nil
	})
}

func (m *Monitor) changeStep(change func(*Step)) Step {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.step.Name == "" {
		m.stepStarted = time.Now()
	}
	change(&m.step)
	return m.step
}

func (m *Monitor) currentStep() Step { return m.changeStep(func(*Step) {}) }

// watchStep warns of the ranks that keep a step waiting, and has inquire look at the next rank that the step needs.
// That is enough to find ranks that differ: around the ring, one of them follows a rank of the other side.
func (m *Monitor) watchStep(inquire func(ctx context.Context, next int) (answered bool)) (leave func()) {
	step, next := m.currentStep(), (m.group.Rank()+1)%m.group.Size()
	for !step.needs(next) {
		next = (next + 1) % m.group.Size()
	}
	ctx, cancel := context.WithCancel(context.Background())
	var inquiring sync.WaitGroup
	inquiring.Go(func() {
		for pause := stepInquiry; ; {
			select {
			case <-ctx.Done():
				return
			case <-time.After(pause):
			}
			// Each question to a stopped rank stays in its listener's queue.
			if pause *= 2; inquire(ctx, next) {
				pause = stepInquiry
			}
		}
	})
	stopWarning := lateness.Watch(m.config, m.group.Subject(), step.Name, func(ctx context.Context) string {
		reports := m.collectAll(ctx)
		h := m.explainHoldUp(ctx, reports, m.group.Rank(), reports.lateToStep(m.group.Rank()))
		if h == nil {
			m.setLate(nil)
			return ""
		}
		m.setLate(h.timeout(h.findings))
		return h.findings
	})
	return func() {
		cancel()
		stopWarning()
		inquiring.Wait()
		m.setLate(nil)
		m.changeStep(func(s *Step) { *s = Step{Number: s.Number, Shrinks: s.Shrinks} })
	}
}

// lateToStep returns the ranks that have not come to the step that a rank is in.
func (reports Reports) lateToStep(waiter int) (missing []int) {
	step := &reports[waiter].Step
	for rank, r := range reports {
		if step.Name != "" && step.needs(rank) && (r == nil || !r.Step.joins(step)) {
			missing = append(missing, rank)
		}
	}
	return missing
}

// findStepDispute finds a rank that waits in a collective which another has passed over for a step. It returns nil
// if there is none.
func findStepDispute(reports Reports) *dispute {
	stepping := func(r *Report, track Track) bool {
		return r != nil && r.Step.Name != "" && r.Step.Name != shrink && (track == HostCollectives || r.Step.Settled)
	}
	type position struct {
		collective
		step uint64
	}
	checked := map[position]bool{}
	for _, waiter := range reports {
		if waiter == nil {
			continue
		}
		for _, wait := range waiter.Waits {
			passedOver := func(r *Report) bool {
				return stepping(r, wait.Track) && r.Step.Number > waiter.Step.Number && !r.made(wait.Track, wait.Number)
			}
			at := position{collective{wait.Track, wait.Number}, waiter.Step.Number}
			if wait.Track.collective() && !checked[at] && slices.ContainsFunc(reports, passedOver) {
				return reports.divide(wait, passedOver)
			}
			checked[at] = true
		}
	}
	return nil
}

// divide sorts the ranks into those that have made a collective, and those that passed over it.
func (reports Reports) divide(wait Wait, passedOver func(*Report) bool) *dispute {
	d := &dispute{track: wait.Track, number: wait.Number}
	for rank, r := range reports {
		switch {
		case passedOver(r):
			d.groups = addToGroup(d.groups, choice{step: r.Step.Name}, rank)
		case r != nil && r.made(wait.Track, wait.Number):
			d.groups = addToGroup(d.groups, choice{shape: wait.Shape}, rank)
		default:
			d.absent = append(d.absent, rank)
		}
	}
	sortGroups(d.groups)
	return d
}
