package shm

import (
	"bytes"
	"testing"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
)

func TestAFillerChangesItsWayAfterTwoTrialsInARow(t *testing.T) {
	var f filler
	for i, trial := range []struct {
		cached, streamed uint64
		streams          bool
	}{
		{100, 50, false}, {100, 50, false}, // neighbours
		{9000, 50, false}, {100, 50, false}, // an interruption
		{400, 80, false}, {400, 80, true}, // distant cores
		{400, 9000, true}, {400, 80, true},
		{100, 50, true}, {100, 50, false},
	} {
		other := trial.streamed
		if f.usual = trial.cached; f.streams {
			f.usual, other = trial.streamed, trial.cached
		}
		if f.judge(other); f.streams != trial.streams {
			t.Fatalf("after trial %d, streams is %v", i, f.streams)
		}
	}
}

func TestMessagesArriveWholeEitherWayAndInTrials(t *testing.T) {
	for _, streams := range []bool{false, true} {
		a, b := linkedPair(t)
		a.filler.streams = streams
		for i := range 2 * messagesPerTrial {
			data := bytes.Repeat([]byte{byte(i)}, leastStreamedBytes-2+i)
			m := &transport.Message{Bytes: len(data), Protocol: plan.Simple}
			post(t, a, m, data)
			if got, err := b.Receive(m); err != nil || !bytes.Equal(view(got, len(data)), data) {
				t.Fatalf("message %d is wrong, with error %v", i, err)
			}
			b.Release()
		}
		if reduce.StreamingPays() && a.filler.usual == 0 {
			t.Error("no message was timed")
		}
	}
}
