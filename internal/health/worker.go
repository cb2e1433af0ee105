package health

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/fault"
)

// worker holds what the ranks of one bootstrap.Group.Worker share.
type worker struct {
	// monitors is guarded by the registry.
	monitors []*Monitor
	// cause is nil unless a failure stands.
	cause atomic.Pointer[cause]

	mu sync.Mutex
	// overcome is the latest loss of ranks that the program has gone on from.
	overcome *fault.Error
}

// registry holds the monitors that are running, oldest first.
type registry struct {
	mu       sync.Mutex
	monitors []*Monitor
	workers  map[string]*worker
}

var process = registry{workers: map[string]*worker{}}

func (r *registry) add(m *Monitor) {
	r.mu.Lock()
	defer r.mu.Unlock()
	name := m.group.Worker(m.group.Rank())
	if r.workers[name] == nil {
		r.workers[name] = &worker{}
	}
	w := r.workers[name]
	r.monitors, w.monitors = append(r.monitors, m), append(w.monitors, m)
	m.worker.Store(w)
}

func (r *registry) remove(m *Monitor) {
	r.mu.Lock()
	defer r.mu.Unlock()
	isIt, w := func(other *Monitor) bool { return other == m }, m.worker.Load()
	r.monitors = slices.DeleteFunc(r.monitors, isIt)
	if w.monitors = slices.DeleteFunc(w.monitors, isIt); len(w.monitors) == 0 {
		delete(r.workers, m.group.Worker(m.group.Rank()))
	}
}

// Monitors returns one monitor for each open rank of this process, oldest first.
func Monitors() []*Monitor {
	process.mu.Lock()
	defer process.mu.Unlock()
	return slices.Clone(process.monitors)
}

// siblings returns the monitors of the worker's other communicators.
func (m *Monitor) siblings() []*Monitor {
	process.mu.Lock()
	defer process.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(m.worker.Load().monitors), func(other *Monitor) bool { return other == m })
}
