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

// shortTime returns the time for a short call.
func (e *Engine) shortTime() uint64 {
	r := &e.short.reading
	if r.uses--; r.uses < 0 {
		now := clock.Ticks()
		if r.uses = 0; now-r.ticks < closeTicks && !e.meter.tracing() {
			r.uses = sharingCalls
		}
		r.ticks = now
	}
	return r.ticks
}

// noteShort gives the latest call of a track a time but no length.
func (e *Engine) noteShort(track int, shape call.Packed, bytes int, signature uint64) {
	entry, now := e.recorders[track].At(e.calls[track]), e.shortTime()
	entry.Number, entry.Shape, entry.Signature = e.calls[track], shape, signature
	entry.Started, entry.Finished = now, now
	if e.meter.count(shape, bytes); e.meter.tracing() {
		e.meter.logs[track].Add(*entry)
	}
}

// recordBrief counts and notes a send, a receive or a one-sided call that has needed no task.
func (e *Engine) recordBrief(c *call.Shape) {
	if e.calls[1]++; health.Checked {
		shape := c.Pack()
		e.noteShort(1, shape, c.PartBytes(), shape.Signature(e.calls[1]))
	}
}

// recordShort notes the latest collective.
func (e *Engine) recordShort(shape call.Packed, bytes int, signature uint64) {
	if health.Checked {
		e.noteShort(0, shape, bytes, signature)
		e.history.Record(e.calls[0], shape)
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
