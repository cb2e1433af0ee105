package clock

import (
	"testing"
	"time"
)

func TestTicksBecomeTheTimeAtWhichTheyWereTaken(t *testing.T) {
	time.Sleep(20 * time.Millisecond)
	before, ticks, after := time.Now(), Ticks(), time.Now()
	time.Sleep(20 * time.Millisecond)
	got := time.Unix(0, int64(NewScale().UnixNano(ticks)))
	if got.Before(before.Add(-time.Millisecond)) || got.After(after.Add(time.Millisecond)) {
		t.Errorf("got %v, want %v to %v", got, before, after)
	}
}

func BenchmarkTicks(b *testing.B) {
	for b.Loop() {
		Ticks()
	}
}
