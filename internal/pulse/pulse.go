// Package pulse gives the periodic checks of many communicators one timer, so that an idle process seldom wakes.
package pulse

import (
	"container/list"
	"sync"
	"time"
)

var origin = time.Now()

// Until returns the time to the next multiple of an interval. Timers that keep to those wake the process together.
func Until(interval time.Duration) time.Duration { return interval - time.Since(origin)%interval }

// Set runs one goroutine for each interval that is in use. The zero value is ready.
type Set struct {
	mu     sync.Mutex
	timers map[time.Duration]*timer
}

type timer struct {
	checks  list.List // of func(), under the Set's lock
	stopped chan struct{}
	running sync.WaitGroup
}

// Every calls check at every interval, until stop has returned. A check must not block or use the Set. A process that
// was stopped or starved misses calls.
func (s *Set) Every(interval time.Duration, check func()) (stop func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.timers[interval]
	if t == nil {
		if t = (&timer{stopped: make(chan struct{})}); s.timers == nil {
			s.timers = map[time.Duration]*timer{}
		}
		s.timers[interval] = t
		t.running.Go(func() { s.run(t, interval) })
	}
	entry := t.checks.PushBack(check)
	return func() {
		s.mu.Lock()
		t.checks.Remove(entry)
		last := t.checks.Len() == 0
		if last {
			delete(s.timers, interval)
			close(t.stopped)
		}
		if s.mu.Unlock(); last {
			t.running.Wait()
		}
	}
}

func (s *Set) run(t *timer, interval time.Duration) {
	due := time.NewTimer(Until(interval))
	defer due.Stop()
	for {
		select {
		case <-t.stopped:
			return
		case <-due.C:
			due.Reset(Until(interval))
		}
		s.mu.Lock()
		for entry := t.checks.Front(); entry != nil; entry = entry.Next() {
			entry.Value.(func())()
		}
		s.mu.Unlock()
	}
}
