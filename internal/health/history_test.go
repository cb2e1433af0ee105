package health

import (
	"testing"

	"github.com/shoal/shoal/internal/call"
)

func TestHistoryFindsEveryCallThatItStillHolds(t *testing.T) {
	h := new(History)
	const first, repeats = ^uint64(0) - 1000, 3
	calls := uint64(repeats * (len(h.ring) + 10))
	shapeOf := func(i uint64) call.Packed { return call.Packed{Count: i / repeats} }
	for i := range calls {
		h.Record(first+i, shapeOf(i))
	}
	for i := range calls + 2 {
		entry, found := h.Find(first+i, first+calls-1)
		if held := i >= 10*repeats && i < calls; found != held || found && (entry.Shape != shapeOf(i) || !entry.whole()) {
			t.Fatalf("call %d: got %+v, %v", i, entry, found)
		}
	}
}
