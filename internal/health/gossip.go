package health

import (
	"unsafe"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/memory"
)

// Calls can differ without a message being rejected: each rank may be waiting for the other, or both may
// think that they are the root. So a rank gossips the signatures of its recent calls to the next.

// signatures holds the recent collectives of both tracks, each at its place in the flight recorder.
type signatures [DeviceCollectives + 1][FlightRecorderLength]struct{ number, signature uint64 }

func (s *signatures) bytes() []byte { return memory.Bytes(unsafe.Slice(s, 1)) }

func (s *signatures) fill(calls *Calls) {
	for track := range s {
		for _, entry := range calls[track] {
			place := &s[track][entry.Number%FlightRecorderLength]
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
	gossipFrom int
	unsent     bool
	// comparedStatuses is how many final statuses own has been compared with.
	comparedStatuses int
}

func (w *watcher) compareCalls(activity uint64) *fault.Error {
	if activity != w.activity {
		for _, engine := range w.engines {
			engine.Recent(&w.calls)
		}
		w.own.fill(&w.calls)
		w.activity, w.unsent, w.comparedStatuses = activity, true, 0
	}
	if w.unsent {
		w.unsent = !w.group.Gossip(w.own.bytes())
	}
	from, fresh := w.group.TakeGossip(w.heard.bytes())
	if fresh {
		w.gossipFrom = from
	}
	if w.own.contradicts(&w.heard) || fresh && w.contradictsHistory() {
		w.heard = signatures{}
		return w.compareWith(w.gossipFrom)
	}
	var previous *Report // which many ranks may share
	for ; w.comparedStatuses < len(w.departed); w.comparedStatuses++ {
		rank := w.departed[w.comparedStatuses]
		last := w.finalStatus(rank)
		if last != previous && w.contradictsFinalStatus(last) {
			w.comparedStatuses++
			return w.compareWith(rank)
		}
		previous = last
	}
	return nil
}

// contradictsHistory is for gossip from a rank that is further behind than the flight recorder reaches.
func (w *watcher) contradictsHistory() bool {
	for i, theirs := range &w.heard[HostCollectives] {
		if mine := w.own[HostCollectives][i]; theirs.signature == 0 || int64(mine.number-theirs.number) <= 0 {
			continue
		}
		for _, engine := range w.engines {
			if h, ok := engine.(historyKeeper); ok {
				if entry, found := h.Recall(theirs.number); found && entry.Signature != theirs.signature {
					return true
				}
			}
		}
	}
	return false
}

func (w *watcher) contradictsFinalStatus(status *Report) bool {
	var last signatures
	last.fill(&status.Calls)
	return w.own.contradicts(&last)
}
