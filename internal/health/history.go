package health

import (
	"slices"
	"sort"

	"github.com/shoal/shoal/internal/call"
)

// History holds the shapes of many more collectives than a flight recorder, for ranks that can run far ahead of a
// peer: as far as a socket's buffers, or a long pipeline, have room for small messages. It notes only changes
// of shape, so that a call that repeats touches no new memory.
type History struct {
	latest  call.Packed
	changes uint64
	ring    [1 << 16]change
}

type change struct {
	number uint64
	shape  call.Packed
}

// Record notes a collective. It must be given every one, in order.
func (h *History) Record(number uint64, shape call.Packed) {
	if shape != h.latest || h.changes == 0 {
		h.latest, h.ring[h.changes%uint64(len(h.ring))] = shape, change{number, shape}
		h.changes++
	}
}

// Find returns a collective's entry, without times, given the number of the latest.
func (h *History) Find(number, latest uint64) (Entry, bool) {
	if h == nil || int64(latest-number) < 0 {
		return Entry{}, false
	}
	back := func(i int) change { return h.ring[(h.changes-1-uint64(i))%uint64(len(h.ring))] }
	kept := int(min(h.changes, uint64(len(h.ring))))
	i := sort.Search(kept, func(i int) bool { return int64(number-back(i).number) >= 0 })
	if i == kept {
		return Entry{}, false
	}
	shape := back(i).shape
	return Entry{Number: number, Shape: shape, Signature: shape.Signature(number)}, true
}

// historyKeeper is an Engine that may keep a History.
type historyKeeper interface {
	Recall(number uint64) (Entry, bool)
}

// callNumbers holds the numbers, by track, of the collectives that a rank remembers.
type callNumbers [DeviceCollectives + 1][]uint64

func (r *Report) callNumbers() (numbers callNumbers) {
	for track := range numbers {
		for _, entry := range r.Calls[track] {
			numbers[track] = append(numbers[track], entry.Number)
		}
	}
	return numbers
}

// recallFor adds to this rank's report the calls of the ranks that are behind it.
func (m *Monitor) recallFor(reports Reports) {
	own, done := reports[m.group.Rank()], map[[len(callNumbers{})]*Entry]bool{}
	for _, r := range reports {
		if r == nil || r == own {
			continue
		}
		// Reports that were briefs share their calls.
		calls := [...]*Entry{firstOf(r.Calls[HostCollectives]), firstOf(r.Calls[DeviceCollectives])}
		if !done[calls] {
			done[calls] = true
			m.recall(own, r.callNumbers())
		}
	}
}

// firstOf identifies a list that may be shared.
func firstOf[T any](list []T) *T {
	if len(list) == 0 {
		return nil
	}
	return &list[0]
}

// recall adds to a report the calls that the asker names and that have left this rank's flight recorder.
func (m *Monitor) recall(r *Report, w callNumbers) {
	m.observing.RLock()
	defer m.observing.RUnlock()
	for _, engine := range m.engines {
		h, ok := engine.(historyKeeper)
		if !ok {
			continue
		}
		var own Calls
		engine.Recent(&own)
		for track, numbers := range w {
			if len(own[track]) > 0 && len(r.Calls[track]) > 0 {
				r.Calls[track] = slices.Concat(recallBefore(h, numbers, r.Calls[track][0].Number), r.Calls[track])
			}
		}
	}
}

func recallBefore(h historyKeeper, numbers []uint64, oldest uint64) (entries []Entry) {
	for _, number := range numbers {
		if entry, found := h.Recall(number); found && int64(number-oldest) < 0 {
			entries = append(entries, entry)
		}
	}
	return entries
}
