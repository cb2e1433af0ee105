package health

import (
	"context"
	"fmt"
	"slices"
	"time"
)

const (
	// A call was held up if one rank spent this much longer in it than another, and at least twice as long.
	noticeable = 200 * time.Microsecond
	// habit is the fewest late calls that can be a habit.
	habit = 3
	// forgiveness is how long after a communicator's last call its lateness says something about the job.
	forgiveness = 5 * time.Minute
)

// Lateness is a rank's share of the blame for the recent collectives that were held up.
type Lateness struct {
	LateCalls             int     `json:"late_calls"`
	MeanDelayMicroseconds float64 `json:"late_by_us"`
	// Habitual says that the rank caused more than half of all the delay, over several calls.
	Habitual bool `json:"habitually_late"`
}

// Lateness needs no common clock: all ranks leave a collective without a root at about the same time,
// so the one that spent the least time in it came last.
func (reports Reports) Lateness() (byRank []Lateness, delayedCalls int) {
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
func commonCalls(reports Reports) (calls [][]time.Duration) {
	if slices.Contains(reports, nil) {
		return nil
	}
	for _, track := range []Track{HostCollectives, DeviceCollectives} {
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

// Delay returns how late the rank was on average.
func (l Lateness) Delay() time.Duration {
	return time.Duration(l.MeanDelayMicroseconds) * time.Microsecond
}

// Habit continues a sentence that names a rank that is habitually late.
func (l Lateness) Habit(delayedCalls int) string {
	return fmt.Sprintf("is habitually late: it came last to %d of %d recent calls that were held up, by %v on average",
		l.LateCalls, delayedCalls, l.Delay())
}

// InUse reports whether this rank has made enough collectives to show a habit, and one of them lately.
func (m *Monitor) InUse() bool {
	return slices.ContainsFunc(m.Report().Calls[:HostTransfers], func(calls []Entry) bool {
		return len(calls) >= habit && time.Since(time.Unix(0, int64(calls[len(calls)-1].Started))) < forgiveness
	})
}

// stragglerIn returns nil unless a rank is habitually late.
func (m *Monitor) stragglerIn(reports Reports) *suspect {
	byRank, delayedCalls := reports.Lateness()
	rank := slices.IndexFunc(byRank, func(l Lateness) bool { return l.Habitual })
	if rank < 0 || !m.InUse() {
		return nil
	}
	who, l := m.culprit(rank, ""), byRank[rank]
	return &suspect{
		Who: who, Worker: m.group.Worker(rank), From: rank, Delay: l.Delay(), Finding: fmt.Sprintf("%v %s", who, l.Habit(delayedCalls)),
	}
}

// stragglerBehind returns the rank whose habit accounts for most of this one's delay in another communicator, or nil.
func (m *Monitor) stragglerBehind(ctx context.Context, delay time.Duration) *suspect {
	if !m.InUse() {
		return nil
	}
	if s := m.stragglerIn(m.Survey(ctx).Reports); s != nil && s.From != m.group.Rank() && 2*s.Delay >= delay {
		return s
	}
	return nil
}
