package health

import (
	"context"
	"encoding/json"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/fault"
)

// registry holds the monitors that are running, oldest first.
type registry struct {
	mu       sync.Mutex
	monitors []*Monitor
}

var process registry

func (r *registry) add(m *Monitor) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.monitors = append(r.monitors, m)
}

func (r *registry) remove(m *Monitor) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.monitors = slices.DeleteFunc(r.monitors, func(other *Monitor) bool { return other == m })
}

// Monitors returns one monitor for each open rank of this process, oldest first.
func Monitors() []*Monitor {
	process.mu.Lock()
	defer process.mu.Unlock()
	return slices.Clone(process.monitors)
}

// outsideWait is a wait of a rank's process in another communicator.
type outsideWait struct {
	Call string
	// Awaited has that communicator's numbers.
	Awaited []fault.Culprit
}

func (d *outsideWait) awaits(rank fault.Culprit) bool {
	return slices.ContainsFunc(d.Awaited, func(c fault.Culprit) bool { return c.Host == rank.Host && c.PID == rank.PID })
}

// waitsElsewhere returns another communicator in which this rank is waiting, or nil. Among ranks that share
// a process there is no telling whose the other communicators are.
func (m *Monitor) waitsElsewhere() *Monitor {
	peers, self := m.group.Peers(), m.group.Rank()
	for rank, peer := range peers {
		if rank != self && peer.Process == peers[self].Process {
			return nil
		}
	}
	for _, other := range Monitors() {
		if other != m && other.Err() == nil && len(other.Report().Waits) > 0 {
			return other
		}
	}
	return nil
}

// findOutsideWait returns nil unless the rank is waiting in another communicator.
func (m *Monitor) findOutsideWait() *outsideWait {
	other := m.waitsElsewhere()
	if other == nil {
		return nil
	}
	reports, rank := other.collectAll(m.healthy), other.group.Rank()
	if len(reports[rank].Waits) == 0 {
		return nil
	}
	awaited, _ := reports.follow(rank)
	if len(awaited) == 0 {
		awaited = reports.Awaited(rank)
	}
	d := &outsideWait{Call: reports[rank].Waits[0].String()}
	for _, rank := range awaited {
		d.Awaited = append(d.Awaited, other.culprit(rank, ""))
	}
	return d
}

// collectOutsideWaits asks the ranks where else they are waiting. The result is by rank.
func (m *Monitor) collectOutsideWaits(reports Reports, ranks []int) []*outsideWait {
	outside := make([]*outsideWait, len(reports))
	ranks = slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool { return reports[rank] == nil || reports[rank].Closed })
	// Each may in turn have to wait for a frozen rank.
	m.askEach(m.healthy, ranks, 2*answerTime, func(ctx context.Context, rank int) {
		if answer, err := m.group.Ask(ctx, rank, []byte(outsideWaitQuestion)); err == nil {
			var d *outsideWait
			if json.Unmarshal(answer, &d) == nil && d != nil && len(d.Awaited) > 0 {
				outside[rank] = d
			}
		}
	})
	return outside
}
