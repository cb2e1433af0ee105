package bench

import (
	"testing"

	"github.com/shoal/shoal/internal/reduce"
)

// interruptedHost takes 20 µs for every batch but the first, which takes 120.
type interruptedHost struct {
	Host
	batches int
}

func (h *interruptedHost) Time(_, _ func() error) (float64, error) {
	if h.batches++; h.batches == 1 {
		return 120, nil
	}
	return 20, nil
}

func TestTheMedianLeavesOutAnInterruptedRun(t *testing.T) {
	for _, c := range []struct {
		median         bool
		bytes, batches int
		microseconds   float64
	}{{true, 256 << 10, 9, 1}, {true, 4 << 20, 3, 1}, {true, 32 << 20, 1, 6}, {false, 256 << 10, 1, 6}} {
		host, nothing := &interruptedHost{}, func() error { return nil }
		r := runner{
			Sweep: &Sweep{Options: Options{Iterations: 20, GroupSize: 1, Median: c.median}, device: host},
			trial: Trial{Workload: Workload{Type: reduce.Uint8, Ranks: 2, Count: c.bytes}}, call: nothing, wait: nothing, barrier: nothing,
		}
		if got, err := r.time(); err != nil || got != c.microseconds || host.batches != c.batches {
			t.Errorf("%+v: got %v µs from %d batches, and %v", c, got, host.batches, err)
		}
	}
}
