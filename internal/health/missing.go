package health

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/fault"
)

// holdUp is who keeps a rank's call waiting.
type holdUp struct {
	call     string
	culprits []fault.Culprit
	findings string
	// behind holds the ranks that the culprits are themselves held up by, if there are any.
	behind []fault.Culprit
	cause  string // what those do
	// ring says that the ranks wait for each other.
	ring bool
}

func (h *holdUp) origins() []fault.Culprit {
	if h.behind != nil {
		return h.behind
	}
	return h.culprits
}

func (h *holdUp) timeout(detail string) *fault.Error {
	failure := &fault.Error{Kind: fault.Timeout, Culprits: h.culprits, Detail: detail}
	if h.behind != nil {
		failure.Origin = &fault.Error{Kind: fault.Timeout, Culprits: h.behind, Detail: h.cause}
	}
	return failure
}

// diagnoseTimeout names the ranks that this one is really waiting for. Outside the engines, the caller
// knows which ranks are missing from its step, and lists them in ascending order.
func (m *Monitor) diagnoseTimeout(why string, missing []int) *fault.Error {
	h, failure := m.findHoldUp(missing)
	switch {
	case failure != nil:
		return failure
	case h == nil:
		return m.blameSelf(fault.Timeout, fmt.Sprintf("gave up because %s, though it was waiting for no other rank; allow more time", why), nil)
	}
	detail := fmt.Sprintf("%s. %s gave up on %s, because %s", h.findings, m.group.Subject(), h.call, why)
	return h.timeout(detail)
}

// findHoldUp asks all ranks. It returns a fault if they show one, and neither if this rank waits for nobody.
func (m *Monitor) findHoldUp(missing []int) (*holdUp, *fault.Error) {
	reports := m.collectAll(m.healthy)
	if failure := m.blameLost(); failure != nil {
		return nil, failure
	}
	if d := findDispute(reports); d != nil {
		return nil, m.blameMinority(d)
	}
	return m.explainHoldUp(m.healthy, reports, m.group.Rank(), missing), nil
}

func (m *Monitor) explainHoldUp(ctx context.Context, reports Reports, waiter int, missing []int) *holdUp {
	own, graph, h := reports[waiter], reports.WaitGraph(), &holdUp{}
	var idle, blocked []int
	switch {
	case len(missing) > 0:
		idle, blocked = graph.follow(missing...)
		// The ranks that came to the step wait for nobody in an engine, yet are not at fault.
		idle = slices.DeleteFunc(idle, func(rank int) bool {
			_, isMissing := slices.BinarySearch(missing, rank)
			return !isMissing && reports[rank] != nil && reports[rank].Step.joins(&own.Step)
		})
		h.call = cmp.Or(own.Step.Name, "connecting to a peer")
	case len(own.Waits) > 0:
		idle, blocked = graph.follow(waiter)
		h.call = m.spell(own.Waits[0])
	default:
		return nil
	}
	var findings []string
	if suspects := m.suspectsAmong(reports, idle); len(suspects) > 0 {
		findings = h.blameIdle(m.followTrail(ctx, suspects), suspects)
	} else {
		h.culprits, findings = m.blameBlocked(graph, blocked)
		h.ring = true
	}
	h.findings = fault.JoinSome(findings, "; ")
	return h
}

// blameIdle finds the culprits among the ranks that are in no call. Those at the ends of the trail are named first. A rank
// that is itself held up elsewhere is a culprit only if no other rank of this communicator is.
func (h *holdUp) blameIdle(t trail, idle []suspect) (findings []string) {
	var excused []fault.Culprit
	var unasked []string
	for i, s := range idle {
		if slices.Contains(t.Excused, s.From) {
			excused = append(excused, s.Who)
		} else if h.culprits = append(h.culprits, s.Who); i >= t.Asked {
			unasked = append(unasked, s.Finding)
		}
	}
	if h.culprits == nil {
		h.culprits = excused
	}
	if h.ring = len(t.Origins) == 0; h.ring {
		for _, s := range idle[:min(t.Asked, len(idle))] {
			t.Findings = append(t.Findings, s.Finding)
		}
		t.Findings = []string{
			fault.JoinSome(t.Findings, "; "), "the ranks are waiting for each other in several communicators, so give their calls the same order",
		}
	} else if len(excused) > 0 {
		h.behind, h.cause = t.Origins, fault.JoinSome(t.Findings, "; ")
	}
	return slices.Concat(t.Findings, t.Excuses, unasked)
}

func (m *Monitor) describeIdle(rank int, r *Report) (fault.Culprit, string) {
	if r == nil {
		culprit := m.culprit(rank, "")
		return culprit, fmt.Sprintf("%v does not answer: it is stopped, as by a debugger, or its host is cut off", culprit)
	}
	culprit := m.culprit(rank, m.group.Translate(r.LastCalls()))
	state, history := "has not made the call", "it made no call before"
	switch {
	case r.Closed:
		state = "closed the communicator without completing the call"
	case r.Step.Name != "":
		state = "is in " + r.Step.Name + " instead"
	case r.Running() != "":
		state = "is still working on a call"
	}
	if culprit.Call != "" {
		history = "its last was " + culprit.Call
	}
	return culprit, fmt.Sprintf("%v %s (%s)", culprit, state, history)
}

// blameBlocked explains a timeout in which every rank that is waited for is itself waiting.
func (m *Monitor) blameBlocked(graph WaitGraph, blocked []int) (culprits []fault.Culprit, findings []string) {
	verdict := "every rank made the call, but it was not complete in time; allow more, or check the links"
	for _, rank := range blocked {
		wait := graph.reports[rank].Waits[0]
		if !wait.Track.collective() || len(graph.lackingIn(wait)) > 0 {
			verdict = "the ranks are waiting for each other; give their calls the same order, or put them in a Group"
		}
		culprit := m.culprit(rank, m.spell(wait.Shape.Unpack()))
		culprits = append(culprits, culprit)
		findings = append(findings, fmt.Sprintf("%v is in %s, waiting for ranks %v", culprit, m.spell(wait),
			m.jobRanks(graph.Awaited(rank, MostAwaited))))
	}
	return culprits, append([]string{verdict}, findings...)
}
