package host

import (
	"github.com/shoal/shoal/internal/clock"
	"github.com/shoal/shoal/internal/health"
)

// moment is a point in the life of a call.
type moment uint8

const (
	beginning moment = iota
	ending
	// instant is both, for a call that is too short to read the clock twice.
	instant
)

// stamp notes the time in a call's entry, in ticks.
func (e *Engine) stamp(track int, number uint64, m moment) {
	entry := e.journals[track].At(number)
	if !health.Checked || entry.Number != number { // later calls may have taken its place
		return
	}
	switch now := clock.Ticks(); m {
	case beginning:
		entry.Started, entry.Finished = now, 0
	case ending:
		entry.Finished = now
	case instant:
		entry.Started, entry.Finished = now, now
	}
}

// recent returns a track's calls with their times in nanoseconds.
func (e *Engine) recent(track int, room []health.Entry) []health.Entry {
	entries, scale := e.journals[track].RecentInto(room), clock.NewScale()
	for i := range entries {
		entries[i].Started, entries[i].Finished = scale.UnixNano(entries[i].Started), scale.UnixNano(entries[i].Finished)
	}
	return entries
}
