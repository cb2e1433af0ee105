package ucx

import (
	"time"

	"github.com/shoal/shoal/internal/net/poll"
)

// UCX moves data only while it is called. While the rank polls, that does it, and a timer looks on. Once
// the rank has stopped or sleeps, the poller calls UCX whenever the worker's descriptor says so.
const (
	tickTime = time.Millisecond
	// mostRounds bounds the calls of one turn in the background, which holds the lock.
	mostRounds = 64
)

// Flush does nothing: UCX has each frame from the moment that it is sent.
func (t *Transport) Flush() {}

// PrepareSleep has the links that are polled in vain from now on leave the worker watched.
func (t *Transport) PrepareSleep() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.drowsy = true
}

// progress is for the goroutine that polls, and needs the lock.
func (t *Transport) progress() {
	if t.drowsy {
		t.rest()
		return
	}
	t.frame.Call(api.progress, t.worker)
	t.keepTicking()
}

func (t *Transport) keepTicking() {
	t.polled = true
	if !t.ticking {
		t.ticking = true
		t.timer.Reset(tickTime)
	}
}

// rest does the work that there is, and leaves the rest to the poller or the timer. It needs the lock.
func (t *Transport) rest() {
	for range mostRounds {
		if uint32(t.frame.Call(api.progress, t.worker)) == 0 && t.call(api.arm, t.worker) != busy {
			t.Poller.Arm(t.events, poll.Readable)
			return
		}
		t.Poller.Interrupt()
	}
	t.keepTicking()
}

func (t *Transport) tick() {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.stopped:
	case t.polled && !t.drowsy:
		t.polled = false
		t.timer.Reset(tickTime)
	default:
		t.ticking = false
		t.rest()
	}
}

// serve is the poller's handler.
func (t *Transport) serve() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.stopped && (t.drowsy || !t.ticking) {
		t.rest()
	}
}
