package health

import (
	"context"
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/fault"
)

const shrink = "Shrink"

// shrinking is the state of a rank's calls of Shrink, which works after the communicator has failed, and so needs
// verdicts of its own.
type shrinking struct {
	// round counts the mismatches so far. Ranks that call again after one must not meet what is left of it.
	round  int
	cancel context.CancelCauseFunc // of the call under way, or nil
}

// Shrink runs the rendezvous of the ranks that are not excluded. If ranks wait for each other with different lists,
// it fails on all of them.
func (m *Monitor) Shrink(ctx context.Context, excluded []int, rendezvous func(ctx context.Context, round int) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var round int
	m.changeStep(func(s *Step) {
		s.Name, s.Shrinks, s.Excluded = shrink, s.Shrinks+1, slices.Compact(slices.Sorted(slices.Values(excluded)))
		round, m.shrinking.cancel = m.shrinking.round, cancel
	})
	defer m.watchStep(func(ctx context.Context, next int) (answered bool) {
		reports := m.collect(ctx, next)
		own, theirs := reports[m.group.Rank()], reports[next]
		if theirs != nil && theirs.Step.Name == shrink && !theirs.Step.joins(&own.Step) {
			if failure := m.compareShrinks(ctx); failure != nil {
				verdict := Report{Fault: failure, ShrinkRound: round + 1}
				m.group.Announce(verdict.ShrinkRound, encodeNews(verdict))
				m.adopt(&verdict)
			}
		}
		// That step needs this rank. The Shrink goes on, because the other rank may answer the fault by joining it.
		if theirs != nil && theirs.Step.passes(&own.Step) && m.Err() == nil {
			m.fail(m.blameStep(next, theirs.Step.Name), true)
		}
		return theirs != nil
	})()
	err := rendezvous(ctx, round)
	if failure := Explain(err, nil); failure != nil && failure.Kind == fault.RankLost {
		awaitNews(ctx)
	}
	if failure, ok := context.Cause(ctx).(*fault.Error); ok && err != nil { //nolint:errorlint // endShrinkRound passes it bare
		return failure
	}
	return err
}

// blameStep describes a rank that waits in a step while this one waits for it in Shrink.
func (m *Monitor) blameStep(rank int, name string) *fault.Error {
	culprit := m.culprit(rank, name)
	return &fault.Error{Kind: fault.Mismatch, Culprits: []fault.Culprit{culprit}, Detail: fmt.Sprintf(
		"%v called %s, but %v called Shrink and waits for it; every rank must make the same calls in the same order",
		culprit, name, m.culprit(m.group.Rank(), shrink))}
}

func (m *Monitor) endShrinkRound(verdict *Report) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if verdict.ShrinkRound <= m.shrinking.round {
		return
	}
	if m.shrinking.round = verdict.ShrinkRound; m.shrinking.cancel != nil {
		m.shrinking.cancel(verdict.Fault)
	}
}

// compareShrinks returns nil unless this rank's Shrink depends on ranks that wait for each other.
func (m *Monitor) compareShrinks(ctx context.Context) *fault.Error {
	// Reports are not of one moment, so only a call that is there both times counts.
	before, reports := m.collectAll(ctx), m.collectAll(ctx)
	var sides []callGroup
	// Ranks may share one list, whose name is empty if it does not count.
	lists, names := map[string]*Step{}, map[*int]string{}
	for rank, r := range reports {
		if r == nil || before[rank] == nil || r.Step.Name != shrink || before[rank].Step.Shrinks != r.Step.Shrinks {
			continue
		}
		name, known := names[firstOf(r.Step.Excluded)]
		if !known && !m.needsDeparted(&r.Step) {
			name = fmt.Sprint("Shrink without ranks ", r.Step.Excluded)
			lists[name] = &r.Step
		}
		if names[firstOf(r.Step.Excluded)] = name; name != "" {
			sides = addToGroup(sides, choice{step: name}, rank)
		}
	}
	waitsFor := func(a, b callGroup) bool {
		return a.choice != b.choice && slices.ContainsFunc(b.ranks, lists[a.step].needs)
	}
	// A side that waits for no other may yet complete, and then so may those that wait for it.
	for count := 0; count != len(sides); {
		count = len(sides)
		all := slices.Clone(sides)
		sides = slices.DeleteFunc(sides, func(a callGroup) bool {
			return !slices.ContainsFunc(all, func(b callGroup) bool { return waitsFor(a, b) })
		})
	}
	if len(sides) == 0 {
		return nil
	}
	sortGroups(sides)
	failure, findings := m.blameGroups(sides)
	failure.Detail = findings + "; the ranks that stay must all pass the same list"
	return failure
}

// needsDeparted reports whether a Shrink is about to fail by itself, after which its ranks may try a longer list.
func (m *Monitor) needsDeparted(s *Step) bool {
	for rank := range m.group.Size() {
		if s.needs(rank) && m.isGone(rank) {
			return true
		}
	}
	return false
}
