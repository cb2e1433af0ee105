package health

import (
	"testing"
	"time"

	"github.com/shoal/shoal/internal/fault"
)

func TestARankThatOnceLeftEarlyCanBeACauseAgain(t *testing.T) {
	w, rank := &worker{}, []fault.Culprit{{JobRank: 3, Host: "node7", PID: 9}}
	w.note(&fault.Error{Kind: fault.RankLost, Culprits: rank}, true)
	w.forget(0)
	if w.note(&fault.Error{Kind: fault.RankLost, Culprits: rank}, true) {
		t.Error("late news of the same loss counts as a new failure")
	}
	if !w.note(&fault.Error{Kind: fault.Timeout, Culprits: rank}, true) {
		t.Error("a later timeout does not count")
	}
}

func TestACallThatHangsIsNoRecovery(t *testing.T) {
	w, state := &watcher{Monitor: &Monitor{}}, &worker{}
	state.cause.Store(&cause{first: &fault.Error{Kind: fault.Timeout}, at: time.Now().Add(-2 * recoveryTime)})
	w.worker.Store(state)
	w.waits = []Wait{{Track: HostCollectives}}
	w.noteProgress(true)
	if w.noteProgress(false); state.cause.Load() == nil {
		t.Fatal("the failure was forgotten while the call waits")
	}
	w.waits = nil
	if w.noteProgress(false); state.cause.Load() != nil {
		t.Error("the failure stands after the call has ended")
	}
}
