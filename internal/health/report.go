package health

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
)

// askAtOnce bounds the connections that a diagnosis opens.
const askAtOnce = 64

// report is what a rank tells others about itself.
type report struct {
	Calls Calls
	Waits []Wait
	Fault *Fault
}

func (m *Monitor) report() *report {
	r := &report{Fault: m.fault.Load()}
	m.failing.Lock()
	defer m.failing.Unlock()
	for _, engine := range m.engines {
		engine.Recent(&r.Calls)
		r.Waits, _, _ = engine.Observe(r.Waits)
	}
	return r
}

func (r *report) encode() []byte {
	encoded, _ := json.Marshal(r) // numbers and strings cannot fail
	return encoded
}

// decodeReport returns nil for anything that could not have come from encode.
func decodeReport(encoded []byte) *report {
	r := &report{}
	if json.Unmarshal(encoded, r) != nil || (r.Fault != nil && r.Fault.Kind >= numKinds) ||
		slices.ContainsFunc(r.Waits, func(w Wait) bool { return w.Track >= numTracks }) {
		return nil
	}
	return r
}

// collect returns the reports of this rank and the given ones, by rank. A rank that was not asked, or
// did not answer, has nil.
func (m *Monitor) collect(ctx context.Context, ranks ...int) []*report {
	reports := make([]*report, m.group.Size())
	var asking errgroup.Group
	asking.SetLimit(askAtOnce)
	for _, rank := range slices.Compact(ranks) {
		if rank != m.group.Rank() {
			asking.Go(func() error {
				reports[rank] = m.ask(ctx, rank)
				return nil
			})
		}
	}
	_ = asking.Wait()
	reports[m.group.Rank()] = m.report()
	return reports
}

func (m *Monitor) collectAll(ctx context.Context) []*report {
	ranks := make([]int, m.group.Size())
	for rank := range ranks {
		ranks[rank] = rank
	}
	return m.collect(ctx, ranks...)
}

func (m *Monitor) ask(ctx context.Context, rank int) *report {
	if last := m.farewell(rank); last != nil {
		return last
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	answer, err := m.group.Ask(ctx, rank, nil)
	if err != nil {
		return m.farewell(rank)
	}
	return decodeReport(answer)
}

// made reports whether the rank has made a collective.
func (r *report) made(track Track, number uint64) bool {
	calls := r.Calls[track]
	return len(calls) > 0 && int64(calls[len(calls)-1].Number-number) >= 0
}

// lastCalls describes the latest call of each track; it is empty if there was none.
func (r *report) lastCalls() string {
	var last []string
	for track, calls := range r.Calls {
		if len(calls) > 0 {
			entry := calls[len(calls)-1]
			last = append(last, fmt.Sprintf("%s %d, %v", trackNames[track], entry.Number, entry.Shape.Unpack()))
		}
	}
	return strings.Join(last, ", and ")
}

func (w Wait) String() string {
	if w.Track.collective() {
		return fmt.Sprintf("%s %d, %v", trackNames[w.Track], w.Number, w.Shape.Unpack())
	}
	return w.Shape.Unpack().String()
}
