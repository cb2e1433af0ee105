package health

import (
	"encoding/json"
	"slices"
)

// question is what one monitor asks another.
type question struct {
	Want want
	// Calls are those that the asker remembers, for a report or a brief.
	Calls callNumbers `json:",omitzero"`
	// Last limits a report to so many calls of each track.
	Last int `json:",omitempty"`
	// Known holds the digests that a brief need not spell out.
	Known []string `json:",omitempty"`
	// Ranks are those whose outside waits are wanted.
	Ranks []int `json:",omitempty"`
}

type want int

const (
	wantReport want = iota
	wantBrief
	wantOutsideWait
	// The rest are for large communicators, whose ranks share their surveys.
	wantSignOfLife
	wantAllBriefs
	wantOutsideWaits
)

func (m *Monitor) answer(encoded []byte) []byte {
	var q question
	if json.Unmarshal(encoded, &q) != nil {
		return nil
	}
	switch q.Want {
	case wantOutsideWait:
		return encode(m.findOutsideWait())
	case wantSignOfLife:
		return []byte(sharedMark)
	case wantAllBriefs, wantOutsideWaits:
		return m.askShared(m.open, q)
	}
	r := m.Report()
	if q.Last > 0 {
		for track, calls := range r.Calls {
			r.Calls[track] = calls[max(0, len(calls)-q.Last):]
		}
		return encode(r)
	}
	if m.recall(r, q.Calls); q.Want == wantReport {
		return encode(r)
	}
	b := briefOf(r)
	if slices.Contains(q.Known, b.Ranks[0].Common) {
		b.Common = nil
	}
	return encode(b)
}
