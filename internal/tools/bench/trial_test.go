package bench

import (
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// With one rank an all-reduce is a copy, so faults are easy to plant.
func TestCheckCountsPlantedFaults(t *testing.T) {
	w := Workload{Collective: plan.AllReduce, Type: reduce.Float32, Ranks: 1, Count: 3*period + 5}
	dst, src, stale := make([]float32, w.Count), make([]float32, w.Count), make([]float32, w.Count)
	trial := Trial{Workload: w, Device: Host{}, Group: []Buffers{{shoal.Slice(dst).As(shoal.Uint8), shoal.Slice(src).As(shoal.Uint8)}}}
	for salt, test := range []struct {
		name string
		run  func()
		want int
	}{
		{"right", func() { copy(dst, src); copy(stale, src) }, 0},
		{"stale", func() { copy(dst, stale) }, w.Count},
		{"nothing written", func() {}, w.Count},
		{"tail left out", func() { copy(dst, src[:w.Count-1]) }, 1},
		{"chunk misplaced", func() { copy(dst, src); copy(dst[16384:], src[:16384]) }, 16384},
	} {
		wrong, err := trial.Check(uint64(salt), func() error { test.run(); return nil })
		if wrong != test.want || err != nil {
			t.Errorf("%s: got %d wrong, want %d (%v)", test.name, wrong, test.want, err)
		}
	}
}
