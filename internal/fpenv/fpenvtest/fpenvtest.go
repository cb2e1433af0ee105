// Package fpenvtest runs tests on a thread whose floating-point state C code has changed.
package fpenvtest

import (
	"math"
	"runtime"
	"testing"

	"github.com/shoal/shoal/internal/fpenv"
)

var states = map[string]map[string]fpenv.State{
	"amd64": {"flushing": 0x9fc0, "rounding down": 0x3f80, "rounding up": 0x5f80, "truncating": 0x7f80},
	"arm64": {"flushing": 1<<24 | 1<<19, "rounding down": 2 << 22, "rounding up": 1 << 22, "truncating": 3 << 22},
}[runtime.GOARCH]

// InEachState runs a subtest for each unusual state. What it passes to under runs in that state, and must leave it so.
func InEachState(t *testing.T, test func(t *testing.T, under func(work func()))) {
	if states == nil {
		t.Skip("the floating-point state is known only on amd64 and arm64")
	}
	usual := probe(1, math.SmallestNonzeroFloat32)
	for name, state := range states {
		t.Run(name, func(t *testing.T) {
			test(t, func(work func()) {
				defer fpenv.Set(state).Restore()
				before := probe(1, math.SmallestNonzeroFloat32)
				work()
				if after := probe(1, math.SmallestNonzeroFloat32); before == usual || after != before {
					t.Errorf("sums give %x by default, %x before the work and %x after it", usual, before, after)
				}
			})
		})
	}
}

// probe gives other bits in each state.
//
//go:noinline
func probe(one, tiny float32) [4]uint32 {
	const small = 0x1p-30
	return [...]uint32{
		math.Float32bits(tiny + tiny), math.Float32bits(one + small), math.Float32bits(one - small), math.Float32bits(small - one),
	}
}
