package health

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
)

const (
	// busyTicks is how many looks in a row may be skipped for an engine that is at work.
	busyTicks = 3
	// firstInquiry is the age at which a stalled rank asks its peer for its calls.
	firstInquiry = 400 * time.Millisecond
	// longestTick keeps the time for which the process was suspended from counting as a wait.
	longestTick = time.Second
)

// watcher is the state of the goroutine that looks at the engines. While calls flow it allocates nothing.
type watcher struct {
	*Monitor
	waits    []Wait
	stalls   []stall
	earlier  map[Wait]stall // scratch for trackStalls
	departed []int
	// due lists the peers to compare calls with in this look.
	due []int
	comparison
	dozer
	// warnedAt is the age of the stall that was last warned of, or zero once that has ended.
	warnedAt time.Duration
	// called says that a collective has begun, and has not been seen to end.
	called bool
}

type stall struct {
	Wait
	age time.Duration
	// inquiry is the age at which to compare calls with the peer again.
	inquiry time.Duration
}

func (m *Monitor) watch() {
	w := &watcher{Monitor: m, earlier: make(map[Wait]stall, 64)}
	defer glances.Every(glanceTick, w.glance)()
	if m.config.TraceCalls > 0 && m.sampler.engine != nil {
		defer traceSamples.Every(traceTick, m.sampler.sample)()
	}
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for skipped, quiet, last := 0, 0, time.Now(); m.Err() == nil; {
		if quiet >= quietLooks {
			ticker.Stop()
			w.doze()
			ticker.Reset(tick)
			last = time.Now().Add(-glanceTick / 2) // about when a wait began that the glance has found
			m.Alert()
		}
		select {
		case <-m.healthy.Done():
			return
		case <-ticker.C:
			if skipped++; skipped <= busyTicks && w.busy() {
				if quiet = 0; len(w.stalls) == 0 { // a waiter is busy too whenever it polls, and that time counts
					last = time.Now()
				}
				continue
			}
		case <-m.alert:
		}
		elapsed, activity := min(time.Since(last), longestTick), w.activity
		skipped, last = 0, time.Now()
		if failure := w.look(elapsed); failure != nil {
			m.fail(failure, true)
		}
		if quiet++; len(w.waits) > 0 || w.activity != activity || w.unsent {
			quiet = 0
		}
	}
}

func (w *watcher) busy() bool {
	return slices.ContainsFunc(w.engines, func(e Engine) bool {
		engine, ok := e.(interruptible)
		return ok && engine.Busy()
	})
}

func (w *watcher) look(elapsed time.Duration) *fault.Error {
	var activity uint64
	w.waits = w.waits[:0]
	for _, engine := range w.engines {
		waits, count, err := engine.Observe(w.waits)
		if failure, ok := errors.AsType[*fault.Error](err); ok && failure.Culprits != nil {
			return failure
		}
		if err != nil {
			_ = w.Fail(err)
			return nil
		}
		w.waits, activity = waits, activity+count
	}
	if len(w.waits) > 0 {
		w.countWait(w.waits[0], elapsed)
	}
	w.sampler.sample()
	w.trackStalls(elapsed)
	w.departed = w.closedRanks()
	w.due = w.due[:0]
	for i := range w.stalls {
		if failure := w.examine(&w.stalls[i]); failure != nil {
			return failure
		}
	}
	if len(w.due) > 0 { // all at once, because each stopped peer takes its time not to answer
		if failure := w.compareWith(w.due...); failure != nil {
			return failure
		}
	}
	w.noteProgress(activity != w.activity)
	if failure := w.compareCalls(activity); failure != nil {
		return failure
	}
	return w.warnOfLateness()
}

// noteProgress takes a collective that has ended for a sign of recovery. One that only begins may be the next to hang.
func (w *watcher) noteProgress(called bool) {
	ended := w.called && (called || !slices.ContainsFunc(w.waits, func(wait Wait) bool { return wait.Track.collective() }))
	if w.called = called || w.called && !ended; ended {
		w.goOn(recoveryTime)
	}
}

func (w *watcher) trackStalls(elapsed time.Duration) {
	clear(w.earlier)
	for _, s := range w.stalls {
		w.earlier[s.Wait] = s
	}
	w.stalls = w.stalls[:0]
	for _, wait := range w.waits {
		s, stalled := w.earlier[wait]
		if s.age += elapsed; !stalled {
			s = stall{Wait: wait, inquiry: firstInquiry}
		}
		w.stalls = append(w.stalls, s)
	}
}

func (w *watcher) examine(s *stall) *fault.Error {
	timeout, origin := w.config.Timeout, w.config.TimeoutOrigin
	if set := w.timeout.Load(); set != 0 {
		timeout, origin = time.Duration(set), func() string { return config.ProgramsTimeout }
	}
	switch {
	case s.Got != s.Want:
		return w.diagnoseRejection(s.Wait)
	case s.age >= timeout && !s.HasDeadline:
		return w.diagnoseTimeout(fmt.Sprintf("nothing moved for %v (%s)", timeout, origin()), nil)
	}
	if failure := w.diagnoseClosedPeers(s.Wait, s.age, w.departed); failure != nil {
		return failure
	}
	if s.age < s.inquiry || !s.Track.collective() {
		return nil
	}
	// Gossip does not get past a rank that is behind. The peer's own checks cover a call that it makes
	// later, so these can grow rare.
	s.inquiry = 2 * s.age
	if !slices.Contains(w.due, s.Peer) {
		w.due = append(w.due, s.Peer)
	}
	return nil
}
