package health

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/fault"
)

// listen adopts the faults that other ranks found, and notes the ranks that leave.
func (m *Monitor) listen(ctx context.Context) {
	var verdict <-chan time.Time
	decoded := map[*byte]*Report{}
	for {
		select {
		case <-ctx.Done():
			return
		case message, open := <-m.group.Announcements():
			if !open {
				return
			}
			m.adopt(m.decodeReport(message))
		case <-verdict:
			m.failForLostRanks()
		case departure, open := <-m.group.Departures():
			if !open {
				return
			}
			m.noteDeparture(departure, decoded)
			if departure.Rank == m.group.Rank() {
				m.failForLostRanks()
			} else if !departure.Closed && verdict == nil {
				verdict = time.After(grace)
			}
		}
	}
}

func (m *Monitor) adopt(r *Report) {
	switch {
	case r == nil || r.Fault == nil || r.Fault.Kind == fault.Closed:
	case r.Overcome:
		m.worker.Load().noteRecovery(r.Fault)
	case r.Elsewhere:
		m.worker.Load().note(r.Fault.First(), false)
	default:
		m.fail(r.Fault, false)
		m.endShrinkRound(r)
	}
}

// noteDeparture decodes a final status only once, however many ranks share it.
func (m *Monitor) noteDeparture(departure bootstrap.Departure, decoded map[*byte]*Report) {
	last := decoded[firstOf(departure.FinalStatus)]
	if last == nil {
		last = cmp.Or(m.decodeReport(departure.FinalStatus), &Report{Closed: true})
		decoded[firstOf(departure.FinalStatus)] = last
		m.adopt(last)
	}
	// A large communicator's final statuses hold no fault, but one that was announced before must not come second.
	m.adoptAnnouncements()
	defer m.Alert()
	m.mu.Lock()
	defer m.mu.Unlock()
	if departure.Closed {
		m.finalStatuses[departure.Rank], m.closed = last, append(m.closed, departure.Rank)
	} else {
		m.lost[departure.Rank] = departure
	}
}

func (m *Monitor) adoptAnnouncements() {
	for len(m.group.Announcements()) > 0 {
		m.adopt(m.decodeReport(<-m.group.Announcements()))
	}
}

// failForLostRanks fails the communicator for the ranks that are gone. A fault that was announced earlier comes first, since
// a rank may have exited because of it.
func (m *Monitor) failForLostRanks() {
	m.adoptAnnouncements()
	m.fail(m.blameLost(), true)
}

// blameLost returns nil if no rank has gone without a goodbye.
func (m *Monitor) blameLost() *fault.Error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.lost) == 0 {
		return nil
	}
	failure := &fault.Error{Kind: fault.RankLost}
	var findings []string
	for _, departure := range slices.SortedFunc(maps.Values(m.lost), func(a, b bootstrap.Departure) int { return a.Rank - b.Rank }) {
		culprit, what := m.culprit(departure.Rank, ""), "exited or was killed without closing the communicator"
		switch {
		case departure.Connection != "":
			what = fmt.Sprintf("was not seen to exit, but the connection %s was reset, and new ones are refused; check the "+
				"firewalls between the hosts, and whether its host has restarted", departure.Connection)
		case departure.Rank == m.group.Rank():
			what = "is this rank, which the others gave up when it was silent for longer than SHOAL_PEER_TIMEOUT"
		case departure.Silent && m.config.GivesUpStopped():
			what = "has been silent for longer than SHOAL_PEER_TIMEOUT: it is frozen, or its host is cut off"
		case departure.Silent:
			what = "has been silent for longer than SHOAL_PEER_TIMEOUT, and so has its host: that is down or cut off"
		}
		failure.Culprits, findings = append(failure.Culprits, culprit), append(findings, fmt.Sprintf("%v %s", culprit, what))
	}
	failure.Detail = fault.JoinSome(findings, "; ")
	return m.afterCause(failure)
}

// Departed reports whether a rank has closed its communicator.
func (m *Monitor) Departed(rank int) bool { return m.finalStatus(rank) != nil }

func (m *Monitor) finalStatus(rank int) *Report {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.finalStatuses[rank]
}

// closedRanks returns the ranks that have closed their communicators. The list only ever grows at its end.
func (m *Monitor) closedRanks() []int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.closed
}

// isGone reports whether a rank has departed in any way.
func (m *Monitor) isGone(rank int) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	_, lost := m.lost[rank]
	return lost || m.finalStatuses[rank] != nil
}

// diagnoseClosedPeers explains a stall by ranks that left in good order, but too soon. It returns nil if
// there are none.
func (m *Monitor) diagnoseClosedPeers(w Wait, age time.Duration, departed []int) *fault.Error {
	if age < grace || len(departed) == 0 {
		return nil
	}
	if !w.Track.collective() {
		departed = []int{w.Peer}
	}
	var needed []int
	for _, rank := range departed {
		last := m.finalStatus(rank)
		if last == nil {
			continue
		}
		_, remembered := findEntry(last.Calls[w.Track], w.Number)
		// Nothing shows whether a peer made its half of a transfer, or what a call was that it has forgotten,
		// so those get longer to complete.
		if w.Track.collective() && !last.finished(w.Track, w.Number) ||
			(!w.Track.collective() || !remembered) && age >= 3*grace && rank == w.Peer {
			needed = append(needed, rank)
		}
	}
	if len(needed) == 0 {
		return nil
	}
	if failure := m.compareWith(needed...); failure != nil {
		return failure
	}
	slices.Sort(needed)
	failure := &fault.Error{Kind: fault.RankLost}
	var findings []string
	for _, rank := range needed {
		culprit, finding := m.describeIdle(rank, m.finalStatus(rank))
		failure.Culprits, findings = append(failure.Culprits, culprit), append(findings, finding)
	}
	failure.Detail = fmt.Sprintf("%s. %s was waiting in %s", fault.JoinSome(findings, "; "), m.group.Subject(), m.spell(w))
	return m.afterCause(failure)
}
