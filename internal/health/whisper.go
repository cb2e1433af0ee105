package health

import (
	"slices"
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
)

// Calls can differ without a message being rejected: each rank may be waiting for the other, or both may
// think that they are the root. So when a burst of calls ends, a rank whispers their signatures to the next.

// burstLooks is how many looks a burst may last before its calls are compared anyway.
const burstLooks = 4

// signatures holds the recent collectives of both tracks, each at its place in the journal.
type signatures [DeviceCollectives + 1][JournalLength]struct{ number, signature uint64 }

func (s *signatures) bytes() []byte { return memory.Bytes(unsafe.Slice(s, 1)) }

func (s *signatures) fill(calls *Calls) {
	for track := range s {
		for _, entry := range calls[track] {
			place := &s[track][entry.Number%JournalLength]
			place.number, place.signature = entry.Number, entry.Signature
		}
	}
}

func (s *signatures) contradicts(other *signatures) bool {
	for track := range s {
		for i, mine := range s[track] {
			theirs := other[track][i]
			if mine.number == theirs.number && mine.signature != theirs.signature && mine.signature != 0 && theirs.signature != 0 {
				return true
			}
		}
	}
	return false
}

// comparison is what a watcher keeps in order to compare calls.
type comparison struct {
	// activity is the engines' latest, and noted the one that own was filled at.
	activity, noted uint64
	burst           int
	calls           Calls
	own, heard      signatures
	whisperer       int
	unsent          bool
	// comparedFarewells is how many farewells own has been compared with.
	comparedFarewells int
}

func (w *watcher) compareCalls(activity uint64) *Fault {
	quiet := activity == w.activity
	w.activity = activity
	if activity != w.noted {
		if w.burst++; quiet || w.burst >= burstLooks {
			for _, engine := range w.engines {
				engine.Recent(&w.calls)
			}
			w.own.fill(&w.calls)
			w.noted, w.burst, w.unsent, w.comparedFarewells = activity, 0, true, 0
		}
	}
	if w.unsent {
		w.unsent = !w.group.Whisper(w.own.bytes())
	}
	if from, ok := w.group.TakeWhisper(w.heard.bytes()); ok {
		w.whisperer = from
	}
	if w.own.contradicts(&w.heard) {
		w.heard = signatures{}
		return w.compareWith(w.whisperer)
	}
	if len(w.departed) == w.comparedFarewells {
		return nil
	}
	w.comparedFarewells = len(w.departed)
	if i := slices.IndexFunc(w.departed, w.contradictsFarewell); i >= 0 {
		return w.compareWith(w.departed[i])
	}
	return nil
}

func (w *watcher) contradictsFarewell(rank int) bool {
	var last signatures
	last.fill(&w.farewell(rank).Calls)
	return w.own.contradicts(&last)
}
