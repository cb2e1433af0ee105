package health

import (
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/pulse"
)

// A watcher with nothing to watch dozes. One timer then checks ("glances at") all such communicators of the process. They
// must be polled, because nothing tells the host that a graph is being replayed, and waking the watcher would slow every
// call.
const (
	quietLooks = 20
	glanceTick = 200 * time.Millisecond
	// After this many glances that find nothing, a communicator gets only every second one. Their cost is mostly cache
	// misses.
	closeGlances = 50
)

var glances pulse.Set

// dozer is what the glances share with a watcher.
type dozer struct {
	dozing atomic.Bool
	// activityAtRest is the engines' when the watcher began to doze.
	activityAtRest atomic.Uint64
	glimpsed       []Wait
	// vainGlances belongs to the timer.
	vainGlances int
}

// doze returns when there is something to look at, or the communicator has failed.
func (w *watcher) doze() {
	w.activityAtRest.Store(w.activity)
	w.dozing.Store(true)
	defer w.dozing.Store(false)
	select {
	case <-w.healthy.Done():
	case <-w.alert:
	}
}

func (w *watcher) glance() {
	switch w.vainGlances++; {
	case !w.dozing.Load():
		w.vainGlances = 0
	case w.vainGlances > closeGlances && w.vainGlances%2 == 0:
	case w.stirs():
		w.vainGlances = 0
		w.Alert()
	}
}

func (w *watcher) stirs() bool {
	if w.busy() || w.group.HasGossip() {
		return true
	}
	var activity uint64
	for _, engine := range w.engines {
		waits, count, err := engine.Observe(w.glimpsed[:0])
		if w.glimpsed, activity = waits, activity+count; err != nil || len(waits) > 0 {
			return true
		}
	}
	return activity != w.activityAtRest.Load()
}
