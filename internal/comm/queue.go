package comm

import (
	"slices"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/fault"
)

// Queue is a completion queue: it gives a token for each Work that has ended, to threads of the caller's own. So
// whatever they then run, such as a future's callbacks, holds up no engine.
type Queue struct {
	mu     sync.Mutex
	news   sync.Cond
	tokens []uint64
	ended  bool

	// A GPU does not report that work has ended, so one goroutine polls for as long as there is any.
	polling sync.Mutex
	polled  []watched
}

type watched struct {
	work  *Work
	token uint64
}

// NewQueue returns an empty queue.
func NewQueue() *Queue {
	q := &Queue{}
	q.news.L = &q.mu
	return q
}

// Watch has the token queued once the work has ended.
func (q *Queue) Watch(w *Work, token uint64) error {
	if w.watched.Swap(true) {
		return fault.Invalidf("the work is watched already; watch it once")
	}
	if w.onHostEnd(func() { q.put(token) }) {
		return nil
	}
	q.polling.Lock()
	defer q.polling.Unlock()
	if q.polled = append(q.polled, watched{w, token}); len(q.polled) == 1 {
		go q.keepPolling()
	}
	return nil
}

func (q *Queue) put(token uint64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.tokens = append(q.tokens, token)
	q.news.Signal()
}

// keepPolling rests for longer when there is much to look at, because each look holds up a launch.
func (q *Queue) keepPolling() {
	const restsPerLook = 16
	for rest := markPeriod; ; {
		time.Sleep(rest)
		start := time.Now()
		if !q.poll() {
			return
		}
		rest = max(markPeriod, restsPerLook*time.Since(start))
	}
}

func (q *Queue) poll() (more bool) {
	q.polling.Lock()
	defer q.polling.Unlock()
	q.polled = slices.DeleteFunc(q.polled, func(w watched) bool {
		ended := w.work.Ended()
		if ended {
			q.put(w.token)
		}
		return ended
	})
	return len(q.polled) > 0
}

// Next waits for the oldest token. After End it does not wait, and reports false if there is none.
func (q *Queue) Next() (token uint64, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.tokens) == 0 {
		if q.ended {
			return 0, false
		}
		q.news.Wait()
	}
	token = q.tokens[0]
	q.tokens = slices.Delete(q.tokens, 0, 1)
	return token, true
}

// End ends all waits in Next.
func (q *Queue) End() {
	q.poll()
	q.mu.Lock()
	defer q.mu.Unlock()
	q.ended = true
	q.news.Broadcast()
}
