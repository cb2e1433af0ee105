package host

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/clock"
	"github.com/shoal/shoal/internal/health"
)

// Reading the clock is a twentieth of a short call, so calls that follow each other closely share a reading.
const (
	closeTicks   = 1 << 14 // a few microseconds
	sharingCalls = 7
)

// lastReading is the time of the latest short call, and how many more may use it.
type lastReading struct {
	ticks uint64
	uses  int
}

// recordShort notes the latest collective, with a time but no length.
func (e *Engine) recordShort(shape call.Packed, bytes int, signature uint64) {
	if !health.Checked {
		return
	}
	r := &e.short.reading
	if r.uses--; r.uses < 0 {
		now := clock.Ticks()
		if r.uses = 0; now-r.ticks < closeTicks && !e.meter.tracing() {
			r.uses = sharingCalls
		}
		r.ticks = now
	}
	entry := e.recorders[0].At(e.calls[0])
	entry.Number, entry.Shape, entry.Signature = e.calls[0], shape, signature
	entry.Started, entry.Finished = r.ticks, r.ticks
	e.history.Record(e.calls[0], shape)
	if e.meter.count(shape, bytes); e.meter.tracing() {
		e.meter.logs[0].Add(*entry)
	}
}

func (t *Task) stampStart() {
	if health.Checked {
		entry := t.engine.recorders[trackOf(&t.Call)].At(t.number)
		t.started = clock.Ticks()
		entry.Started, entry.Finished, t.engine.short.reading.uses = t.started, 0, 0
	}
}

func (t *Task) stampEnd() {
	if !health.Checked {
		return
	}
	finished := clock.Ticks()
	// Later calls may have taken its place.
	if entry := t.engine.recorders[trackOf(&t.Call)].At(t.number); entry.Number == t.number {
		entry.Finished = finished
	}
	t.measure(finished)
}

// recent returns a track's calls with their times in nanoseconds.
func (e *Engine) recent(track int, room []health.Entry) []health.Entry {
	return inNanoseconds(e.recorders[track].RecentInto(room))
}

func inNanoseconds(entries []health.Entry) []health.Entry {
	scale := clock.NewScale()
	for i := range entries {
		entries[i].Started, entries[i].Finished = scale.UnixNano(entries[i].Started), scale.UnixNano(entries[i].Finished)
	}
	return entries
}
