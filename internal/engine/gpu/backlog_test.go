package gpu

import (
	"testing"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
)

func TestBacklogIsDoneOnlyWhenNoKernelCanRun(t *testing.T) {
	var sum, send call.Call
	sum.Collective, send.Collective = plan.AllReduce, plan.Send
	for name, c := range map[string]struct {
		last           call.Call
		captured, want bool
	}{"collective": {sum, false, true}, "graph": {sum, true, false}, "send": {send, false, false}} {
		var b backlog
		var recorder health.FlightRecorder
		if !b.done(&recorder) {
			t.Fatal("there is a backlog before any launch")
		}
		b.note([]call.Call{sum, c.last}, c.captured)
		for number := call.FirstCount + 1; number != call.FirstCount+3; number++ {
			queued := b.done(&recorder)
			if recorder.Record(number, sum.Pack()); queued || b.done(&recorder) {
				t.Fatalf("%s: done before call %d has ended", name, number)
			}
			recorder.At(number).Finished = 1
		}
		if b.done(&recorder) != c.want {
			t.Errorf("%s: done is not %v", name, c.want)
		}
	}
}
