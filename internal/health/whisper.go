package health

import (
	"slices"
	"unsafe"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/memory"
)

// Calls can differ without a message being rejected: each rank may be waiting for the other, or both may
// think that they are the root. So a rank whispers the signatures of its recent calls to the next.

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
	// activity is the engines' when own was filled.
	activity   uint64
	calls      Calls
	own, heard signatures
	whisperer  int
	unsent     bool
	// comparedFarewells is how many farewells own has been compared with.
	comparedFarewells int
}

func (w *watcher) compareCalls(activity uint64) *fault.Error {
	if activity != w.activity {
		for _, engine := range w.engines {
			engine.Recent(&w.calls)
		}
		w.own.fill(&w.calls)
		w.activity, w.unsent, w.comparedFarewells = activity, true, 0
	}
	if w.unsent {
		w.unsent = !w.group.Whisper(w.own.bytes())
	}
	from, fresh := w.group.TakeWhisper(w.heard.bytes())
	if fresh {
		w.whisperer = from
	}
	if w.own.contradicts(&w.heard) || fresh && w.contradictsHistory() {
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

// contradictsHistory is for a whisperer that has fallen more than a journal behind.
func (w *watcher) contradictsHistory() bool {
	for i, theirs := range &w.heard[HostCollectives] {
		if mine := w.own[HostCollectives][i]; theirs.signature == 0 || int64(mine.number-theirs.number) <= 0 {
			continue
		}
		for _, engine := range w.engines {
			if h, ok := engine.(historian); ok {
				if entry, found := h.Recall(theirs.number); found && entry.Signature != theirs.signature {
					return true
				}
			}
		}
	}
	return false
}

func (w *watcher) contradictsFarewell(rank int) bool {
	var last signatures
	last.fill(&w.farewell(rank).Calls)
	return w.own.contradicts(&last)
}
