package status

import (
	"slices"
	"time"

	"github.com/shoal/shoal/internal/health"
)

const (
	// A call was held up if one rank spent this much longer in it than another, and at least twice as long.
	noticeable = 200 * time.Microsecond
	// habit is the fewest late calls that can be a habit.
	habit = 3
)

// Lateness is a rank's share of the blame for the recent collectives that were held up.
type Lateness struct {
	LateCalls             int     `json:"late_calls"`
	MeanDelayMicroseconds float64 `json:"late_by_us"`
	// Habitual says that the rank caused more than half of all the delay, over several calls.
	Habitual bool `json:"habitually_late"`
}

// measureLateness needs no common clock: all ranks leave a collective without a root at about the same time,
// so the one that spent the least time in it came last.
func measureLateness(reports health.Reports) (byRank []Lateness, delayedCalls int) {
	byRank = make([]Lateness, len(reports))
	delays := make([]time.Duration, len(reports))
	var total time.Duration
	for _, durations := range commonCalls(reports) {
		shortest, longest := slices.Min(durations), slices.Max(durations)
		if delay := longest - shortest; delay >= max(noticeable, shortest) {
			last := slices.Index(durations, shortest)
			byRank[last].LateCalls++
			delays[last], total, delayedCalls = delays[last]+delay, total+delay, delayedCalls+1
		}
	}
	for rank := range byRank {
		if l := &byRank[rank]; l.LateCalls > 0 {
			l.MeanDelayMicroseconds = float64(delays[rank].Microseconds() / int64(l.LateCalls))
			l.Habitual = l.LateCalls >= habit && 2*delays[rank] > total
		}
	}
	return byRank, delayedCalls
}

// commonCalls returns each rank's time in the collectives without a root that all have finished and remember.
func commonCalls(reports health.Reports) (calls [][]time.Duration) {
	if slices.Contains(reports, nil) {
		return nil
	}
	for _, track := range []health.Track{health.HostCollectives, health.DeviceCollectives} {
		byNumber := map[uint64][]time.Duration{}
		for _, r := range reports {
			for _, entry := range r.Calls[track] {
				if entry.Finished >= entry.Started && entry.Started != 0 && !entry.Shape.Unpack().Collective.Rooted() {
					byNumber[entry.Number] = append(byNumber[entry.Number], time.Duration(entry.Finished-entry.Started))
				}
			}
		}
		for _, durations := range byNumber {
			if len(durations) == len(reports) {
				calls = append(calls, durations)
			}
		}
	}
	return calls
}
