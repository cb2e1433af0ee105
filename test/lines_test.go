package test

import (
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// Tails and misaligned buffers make a warp's lanes part, which once in a while tears a line of ll128.
func TestUnalignedBuffersTearNoLine(t *testing.T) {
	calls := 6
	if realGPU() && !testing.Short() {
		calls = 3000
	}
	w := newWorld(t, onGPU, 3)
	for seed := range uint64(calls) {
		w.run(t, trial{
			Collective: plan.AllReduce, Algorithm: shoal.DDAFlat, Protocol: shoal.LL128, Count: 2049 + int(seed%50),
			Type: []shoal.Type{shoal.Float16, shoal.BFloat16}[seed%2], Op: []shoal.Op{shoal.Sum, shoal.Sum, shoal.Avg}[seed%3],
			Misaligned: seed / 6 % 8, Seed: seed,
		})
	}
}
