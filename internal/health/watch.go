package health

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// watcher is the state of the goroutine that looks at the engines. While calls flow it allocates
// nothing and sends nothing.
type watcher struct {
	*Monitor
	waits        []Wait
	stalls, next []stall
	// activity is the engines' latest, and compared the one that the neighbours' calls were checked at.
	activity, compared uint64
}

type stall struct {
	Wait
	since time.Time
	// inquiry is the age at which to compare calls with the peer again.
	inquiry time.Duration
}

func (m *Monitor) watch(ctx context.Context) {
	w := watcher{Monitor: m}
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for m.Err() == nil {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		case <-m.alert:
		}
		if fault := w.look(ctx); fault != nil && ctx.Err() == nil {
			m.fail(fault, true)
		}
	}
}

func (w *watcher) look(ctx context.Context) *Fault {
	var activity uint64
	w.waits = w.waits[:0]
	for _, engine := range w.engines {
		waits, count, err := engine.Observe(w.waits)
		if err != nil {
			_ = w.Fail(err)
			return nil
		}
		w.waits, activity = waits, activity+count
	}
	now := time.Now()
	w.trackStalls(now)
	for i := range w.stalls {
		if fault := w.examine(ctx, &w.stalls[i], now); fault != nil {
			return fault
		}
	}

	// Calls can differ without anyone waiting, as when two ranks both think that they are the root.
	// So when a burst of calls ends, compare it with both neighbours'.
	quiet := activity == w.activity
	w.activity = activity
	if !quiet || activity == w.compared {
		return nil
	}
	w.compared = activity
	rank, size := w.group.Rank(), w.group.Size()
	return w.compareWith(ctx, (rank+1)%size, (rank+size-1)%size)
}

func (w *watcher) trackStalls(now time.Time) {
	w.next = w.next[:0]
	for _, wait := range w.waits {
		if i := slices.IndexFunc(w.stalls, func(s stall) bool { return s.Wait == wait }); i >= 0 {
			w.next = append(w.next, w.stalls[i])
		} else {
			w.next = append(w.next, stall{Wait: wait, since: now, inquiry: 2 * tick})
		}
	}
	w.stalls, w.next = w.next, w.stalls
}

func (w *watcher) examine(ctx context.Context, s *stall, now time.Time) *Fault {
	age := now.Sub(s.since)
	switch {
	case s.Got != s.Want:
		return w.diagnoseRejection(ctx, s.Wait)
	case age >= w.timeout:
		return w.diagnoseTimeout(ctx, fmt.Sprintf("nothing moved for %v (SHOAL_TIMEOUT)", w.timeout))
	case age >= grace && w.Departed(s.Peer):
		return w.diagnoseClosedPeer(ctx, s.Wait)
	case age >= s.inquiry && s.Track.collective():
		// The peer's own check covers a call that it makes later, so these can grow rare.
		s.inquiry = 2 * age
		return w.compareWith(ctx, s.Peer)
	}
	return nil
}
