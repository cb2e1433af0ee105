package proxy

import (
	"container/list"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/pulse"
)

// A replayed graph cannot wake a thread, so somebody must read its flags. One timer does so for all the threads of a
// process that rest. With few of them it looks as often as they would themselves. With many it slows down while none
// has work, and a replay that follows a pause waits for at most a hundredth of that pause.
const (
	fewResting     = 8
	napPerResting  = 2 * time.Millisecond
	longestLookout = 400 * time.Millisecond
	pausePerNap    = 100
	// announcedTick is for threads that a launch will wake. It lets them see that their communicator has failed.
	announcedTick = time.Second
)

var (
	slowLooks  pulse.Set
	quickLooks lookout
)

// watch calls look, which must not block, from time to time until stop has returned.
func watch(l load, look func()) (stop func()) {
	if l == announced {
		return slowLooks.Every(announcedTick, look)
	}
	return quickLooks.add(look)
}

type lookout struct {
	mu    sync.Mutex
	looks list.List // of func()
	timer *time.Timer
	// nap is the timer's, or zero if it is not running. Changed is when a thread last began to rest, or ended that.
	nap     time.Duration
	changed time.Time
}

// napFor returns a fraction of longestLookout where it can, so that the process's other timers run at the same times.
func napFor(resting int, pause time.Duration) time.Duration {
	nap := longestLookout
	for nap > longNap && nap > min(pause/pausePerNap, time.Duration(resting-fewResting)*napPerResting) {
		nap /= 2
	}
	return max(nap, longNap)
}

func (l *lookout) add(look func()) (remove func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry := l.looks.PushBack(look)
	l.quicken()
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.looks.Remove(entry)
		l.quicken()
	}
}

// quicken takes one thread's work for a sign that the others' will follow. Otherwise a program that replays a graph of
// each communicator in turn would wait long for every one.
func (l *lookout) quicken() {
	switch l.changed = time.Now(); {
	case l.timer == nil:
		l.timer = time.AfterFunc(longNap, l.look)
	case l.nap != longNap:
		l.timer.Reset(longNap)
	}
	l.nap = longNap
}

func (l *lookout) look() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for entry := l.looks.Front(); entry != nil; entry = entry.Next() {
		entry.Value.(func())()
	}
	if l.nap = 0; l.looks.Len() > 0 {
		l.nap = napFor(l.looks.Len(), time.Since(l.changed))
		l.timer.Reset(pulse.Until(l.nap))
	}
}
