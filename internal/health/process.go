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

// processOf leaves what is the same in every communicator.
func processOf(rank fault.Culprit) fault.Culprit {
	return fault.Culprit{Host: rank.Host, PID: rank.PID}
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
	graph := reports.WaitGraph()
	awaited, _ := graph.follow(rank)
	if len(awaited) == 0 {
		awaited = graph.Awaited(rank, len(reports))
	}
	d := &outsideWait{Call: reports[rank].Waits[0].String()}
	for _, rank := range awaited {
		d.Awaited = append(d.Awaited, other.culprit(rank, ""))
	}
	return d
}

// collectOutsideWaits asks the ranks where else they are waiting; in a large communicator, only the first few.
func (m *Monitor) collectOutsideWaits(reports Reports, ranks []int) (byRank map[int]*outsideWait) {
	const few = 8
	ranks = slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool {
		return reports[rank] == nil || reports[rank].Closed || rank == m.group.Rank()
	})
	if !m.large() || len(ranks) == 0 {
		return m.askOutsideWaits(m.healthy, ranks)
	}
	m.decodeShared(m.healthy, question{Want: wantOutsideWaits, Ranks: ranks[:min(len(ranks), few)]}, &byRank)
	return byRank
}

func (m *Monitor) askOutsideWaits(ctx context.Context, ranks []int) map[int]*outsideWait {
	var mu sync.Mutex
	byRank := map[int]*outsideWait{}
	if slices.Contains(ranks, m.group.Rank()) { // on behalf of others
		if d := m.findOutsideWait(); d != nil && len(d.Awaited) > 0 {
			byRank[m.group.Rank()] = d
		}
	}
	// Each may in turn have to wait for a frozen rank.
	m.askEach(ctx, ranks, 2*answerTime, func(ctx context.Context, rank int) {
		if answer, err := m.group.Ask(ctx, rank, encode(question{Want: wantOutsideWait})); err == nil {
			var d *outsideWait
			if json.Unmarshal(answer, &d) == nil && d != nil && len(d.Awaited) > 0 {
				mu.Lock()
				defer mu.Unlock()
				byRank[rank] = d
			}
		}
	})
	return byRank
}
