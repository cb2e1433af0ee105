package host

import (
	"time"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/clock"
	"github.com/shoal/shoal/internal/health"
)

// meter counts the engine's calls, and logs them for a long trace. Its times are in ticks.
type meter struct {
	tallies health.Tallies
	// logs have a limit of zero unless a long trace was asked for.
	logs [2]health.CallLog
}

func (m *meter) count(shape call.Packed, bytes int) {
	tally := m.tallies.Of(shape)
	tally.Calls++
	tally.Bytes += uint64(bytes)
}

func (m *meter) tracing() bool { return m.logs[0].Limit > 0 }

// KeepCalls has the engine log so many calls of each track. It must precede the first.
func (e *Engine) KeepCalls(limit int) { e.meter.logs[0].Limit, e.meter.logs[1].Limit = limit, limit }

// AddTallies adds the engine's counts of its calls.
func (e *Engine) AddTallies(to *health.Tallies) {
	e.mu.Lock()
	own := e.meter.tallies
	e.mu.Unlock()
	scale := clock.NewScale()
	for i := range own {
		own[i].Time = scale.Duration(uint64(own[i].Time))
	}
	to.Add(&own)
}

// Logged stores the calls that KeepCalls has kept.
func (e *Engine) Logged(calls *health.Calls) {
	for log, track := range e.tracks() {
		e.mu.Lock()
		entries := e.meter.logs[log].Entries()
		e.mu.Unlock()
		calls[track] = inNanoseconds(entries)
	}
}

// measure books a task that has ended.
func (t *Task) measure(finished uint64) {
	m, shape := &t.engine.meter, t.Pack()
	if m.tallies.Of(shape).Time += time.Duration(finished - t.started); m.tracing() {
		m.logs[trackOf(&t.Call)].Add(health.Entry{Number: t.number, Shape: shape, Started: t.started, Finished: finished})
	}
}
