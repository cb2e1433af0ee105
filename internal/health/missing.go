package health

import (
	"context"
	"fmt"
	"slices"
)

// diagnoseTimeout names the ranks that this one is really waiting for.
func (m *Monitor) diagnoseTimeout(ctx context.Context, why string) *Fault {
	reports := m.collectAll(ctx)
	if fault := m.findMismatch(reports); fault != nil {
		return fault
	}
	rank := m.group.Rank()
	self := m.culprit(rank, "")
	waits := reports[rank].Waits
	if len(waits) == 0 {
		detail := fmt.Sprintf("%v gave up because %s, though it was waiting for no other rank; allow more time", self, why)
		return &Fault{Kind: Timeout, Culprits: []Culprit{self}, Detail: detail}
	}

	fault := &Fault{Kind: Timeout}
	idle, blocked := followWaits(reports, rank)
	var findings []string
	for _, rank := range idle {
		culprit, finding := m.describeIdle(rank, reports[rank])
		fault.Culprits, findings = append(fault.Culprits, culprit), append(findings, finding)
	}
	if len(idle) == 0 {
		findings = append(findings, "the ranks are waiting for each other")
		for _, rank := range blocked {
			wait := reports[rank].Waits[0]
			culprit := m.culprit(rank, wait.Shape.Unpack().String())
			fault.Culprits = append(fault.Culprits, culprit)
			findings = append(findings, fmt.Sprintf("%v is in %v, waiting for rank %d", culprit, wait, wait.Peer))
		}
	}
	fault.Detail = fmt.Sprintf("%s. Rank %d gave up on %v, because %s", joinSome(findings, "; "), rank, waits[0], why)
	return fault
}

// followWaits walks from a rank to everyone that it depends on, and sorts them into those that wait
// for nobody, which are to blame, and those that are blocked themselves.
func followWaits(reports []*report, start int) (idle, blocked []int) {
	seen := map[int]bool{start: true}
	for queue := []int{start}; len(queue) > 0; queue = queue[1:] {
		rank := queue[0]
		if reports[rank] == nil || len(reports[rank].Waits) == 0 {
			idle = append(idle, rank)
			continue
		}
		blocked = append(blocked, rank)
		for _, wait := range reports[rank].Waits {
			for _, next := range awaited(reports, wait) {
				if !seen[next] {
					seen[next], queue = true, append(queue, next)
				}
			}
		}
	}
	slices.Sort(idle)
	slices.Sort(blocked)
	return idle, blocked
}

// awaited returns the ranks that hold a wait up. For a collective these are all that have not made it,
// not just the neighbour whose message is due.
func awaited(reports []*report, wait Wait) []int {
	var ranks []int
	for rank, r := range reports {
		if wait.Track.collective() && (r == nil || !r.made(wait.Track, wait.Number)) {
			ranks = append(ranks, rank)
		}
	}
	if len(ranks) == 0 && wait.Peer >= 0 && wait.Peer < len(reports) {
		return []int{wait.Peer}
	}
	return ranks
}

func (m *Monitor) describeIdle(rank int, r *report) (Culprit, string) {
	if r == nil {
		culprit := m.culprit(rank, "")
		return culprit, fmt.Sprintf("%v does not answer: it is frozen, or its host is cut off", culprit)
	}
	culprit := m.culprit(rank, r.lastCalls())
	state, history := "has not made the call", "it made no call before"
	if m.Departed(rank) {
		state = "closed the communicator without making the call"
	}
	if culprit.Call != "" {
		history = "its last was " + culprit.Call
	}
	return culprit, fmt.Sprintf("%v %s (%s)", culprit, state, history)
}

// diagnoseClosedPeer explains a wait for a rank that has left in good order.
func (m *Monitor) diagnoseClosedPeer(ctx context.Context, w Wait) *Fault {
	if fault := m.compareWith(ctx, w.Peer); fault != nil {
		return fault
	}
	culprit, finding := m.describeIdle(w.Peer, m.farewell(w.Peer))
	detail := fmt.Sprintf("%s. Rank %d was waiting for it in %v", finding, m.group.Rank(), w)
	return &Fault{Kind: RankLost, Culprits: []Culprit{culprit}, Detail: detail}
}
