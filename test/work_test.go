package test

import (
	"errors"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/comm"
)

func TestWorkOnAGPUReachesTheQueue(t *testing.T) {
	w, queue := newWorld(t, onGPU, 2), comm.NewQueue()
	early, late := w.ranks[0], w.ranks[1]
	w.each(t, func(m *member) error { return errors.Join(m.queueMax(m.take(64)), m.Wait(background, m.stream)) })
	watchACall := func(token uint64) *comm.Work {
		work := &comm.Work{}
		must(t, errors.Join(early.queueMax(early.take(64)), early.core().Mark(early.stream, &work.Handle), queue.Watch(work, token)))
		if ended, err := work.Await(background, time.Now().Add(20*time.Millisecond)); ended || err != nil || work.Ended() {
			t.Fatalf("the call ended without its peer: %v", err)
		}
		return work
	}
	wantToken := func(want uint64) {
		if token, _ := queue.Next(); token != want {
			t.Fatalf("got token %d, want %d", token, want)
		}
	}

	good := watchACall(1)
	must(t, late.queueMax(late.take(64)))
	wantToken(1)
	must(t, late.Wait(background, late.stream))
	bad := watchACall(2)
	late.Abort()
	wantToken(2)
	must(t, good.Finish(background))
	if err := bad.Finish(background); !errors.Is(err, shoal.ErrAborted) {
		t.Errorf("the aborted call gave %v", err)
	}
}
