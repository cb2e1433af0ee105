package health

import (
	"encoding/json"
	"slices"
	"time"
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
	// Via leads to the worker that is to answer, if that is not the one that is asked.
	Via []hop `json:",omitempty"`
	// Delay is that of a straggler whose account is wanted.
	Delay time.Duration `json:",omitempty"`
	// Suspects are where a trail starts.
	Suspects []suspect `json:",omitempty"`
	Twin     twinCall  `json:",omitzero"`
}

type want int

const (
	wantReport want = iota
	wantBrief
	wantAccount
	wantTwinCall
	// The rest are for large communicators, whose ranks share their surveys.
	wantSignOfLife
	wantAllBriefs
	wantTrail
)

func (m *Monitor) answer(encoded []byte) []byte {
	var q question
	if json.Unmarshal(encoded, &q) != nil {
		return nil
	}
	if len(q.Via) > 0 {
		return m.passOn(q)
	}
	switch q.Want {
	case wantAccount:
		return encode(m.account(q.Delay))
	case wantTwinCall:
		return encode(m.answerTwinCall(q.Twin))
	case wantSignOfLife:
		return []byte(sharedMark)
	case wantAllBriefs, wantTrail:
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
