package health

import (
	"cmp"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/call"
)

// kindsOfCall is how many values a shape's Collective can have.
const kindsOfCall = 32

// Tally adds up the calls of one kind.
type Tally struct {
	Calls uint64
	// Bytes counts one rank's part of each call.
	Bytes uint64
	// Time runs from each call's start to its end, and Waited is the share in which it could not go on.
	Time, Waited time.Duration
}

// Tallies is indexed by the collective.
type Tallies [kindsOfCall]Tally

// Of returns the tally that a call belongs to.
func (t *Tallies) Of(shape call.Packed) *Tally { return &t[shape.Kind%kindsOfCall] }

// Add adds other tallies.
func (t *Tallies) Add(other *Tallies) {
	for i, more := range other {
		t[i] = Tally{t[i].Calls + more.Calls, t[i].Bytes + more.Bytes, t[i].Time + more.Time, t[i].Waited + more.Waited}
	}
}

// CallLog holds more of a track's finished calls than a flight recorder, for traces. It grows up to its limit.
type CallLog struct {
	Limit   int
	entries []Entry
	oldest  int
}

// Add replaces the latest entry if that is of the same call.
func (l *CallLog) Add(entry Entry) {
	n := len(l.entries)
	switch {
	case n > 0 && l.entries[(l.oldest+n-1)%n].Number == entry.Number:
		l.entries[(l.oldest+n-1)%n] = entry
	case n < l.Limit:
		l.entries = append(l.entries, entry)
	case n > 0:
		l.entries[l.oldest], l.oldest = entry, (l.oldest+1)%n
	}
}

// Entries returns a copy, oldest first.
func (l *CallLog) Entries() []Entry { return slices.Concat(l.entries[l.oldest:], l.entries[:l.oldest]) }

// mergeCalls returns logged and recent calls in the order of their numbers. Where both have a call, the recent one counts.
func mergeCalls(logged, recent []Entry) []Entry {
	all := slices.Concat(recent, logged)
	slices.SortStableFunc(all, func(a, b Entry) int { return cmp.Compare(int64(a.Number-b.Number), 0) })
	return slices.CompactFunc(all, func(a, b Entry) bool { return a.Number == b.Number })
}

// meter is an Engine that counts and logs its own calls. Any other is sampled.
type meter interface {
	// AddTallies leaves Waited to the monitor.
	AddTallies(to *Tallies)
	// Logged stores the calls that its logs hold.
	Logged(calls *Calls)
}
