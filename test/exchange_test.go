package test

import (
	"fmt"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// exchangePatterns has a call for each pattern of the exchange kernel.
var exchangePatterns = []trial{
	{Collective: plan.AllGather, Algorithm: shoal.DDAFlat}, {Collective: plan.ReduceScatter, Algorithm: shoal.DDAFlat},
	{Collective: plan.AllToAll, Algorithm: shoal.DDAFlat}, {Collective: plan.Broadcast, Algorithm: shoal.DDATree},
	{Collective: plan.Reduce, Algorithm: shoal.DDATree}, {Collective: plan.Reduce, Algorithm: shoal.DDAFlat},
	{Collective: plan.Gather, Algorithm: shoal.DDAFlat}, {Collective: plan.Scatter, Algorithm: shoal.DDAFlat},
	{Collective: plan.AllReduce, Algorithm: shoal.DDATree}, {Collective: plan.AllReduce, Algorithm: shoal.DDAFlat},
}

// playExchanges runs each pattern on about so many bytes: aligned with a tail, with odd parts, and with ranks whose
// buffers differ in their alignment. A type of the seed's choice serves each.
func (w *world) playExchanges(t *testing.T, types []shoal.Type, bytes int) {
	size := len(w.ranks)
	for i, tr := range exchangePatterns {
		for variant := range 3 {
			tr.Protocol, tr.Seed = shoal.Simple, scheduleSeed+uint64(3*i+variant)
			tr.Type, tr.InPlace, tr.Misaligned = types[(tr.Seed+uint64(i))%uint64(len(types))], tr.Seed*5, []uint64{0, 0, 0b10110101}[variant]
			parts := max(tr.Collective.Parts(size))
			if tr.Count = bytes / parts / tr.Type.Size() &^ 15; variant > 0 || parts == 1 {
				tr.Count += 1 + 2*int(tr.Seed%7)
			}
			if tr.Collective.Rooted() {
				tr.Root = int(tr.Seed % uint64(size))
			}
			o, want := w.run(t, tr), "exchange"
			if tr.Collective == plan.AllReduce && tr.Algorithm == shoal.DDATree {
				want = "two-shot"
			}
			if o.checkTraffic(t); o.choice.Kernel != want {
				t.Errorf("%+v ran as %+v", tr, o.choice)
			}
		}
	}
}

// A tile has another layout for up to 2, 4 and 8 ranks. Each call has several tiles and a tail.
func TestExchangeKernelHasEveryArithmetic(t *testing.T) {
	for _, size := range []int{2, 3, 4, 7} {
		t.Run(fmt.Sprint(size, " ranks"), func(t *testing.T) { newWorld(t, onGPU, size).exchangeEveryOperation(t) })
	}
}

// exchangeEveryOperation misaligns the first of an odd number of ranks, so that both forms of the kernel run.
func (w *world) exchangeEveryOperation(t *testing.T) {
	size := len(w.ranks)
	for tr := range everyOperation(2 * size) {
		tr.Algorithm, tr.Protocol, tr.Count, tr.Misaligned = shoal.DDAFlat, shoal.Simple, 2999/tr.Type.Size(), uint64(size%2)
		if kernel := w.run(t, tr).choice.Kernel; kernel != "exchange" {
			t.Errorf("%+v ran on the kernel %s", tr, kernel)
		}
	}
}

// With one block, the short calls have one round for each stage, and the long ones go round their slots with a lag of two.
func TestExchangeKernel(t *testing.T) {
	types := []shoal.Type{shoal.Float32, shoal.BFloat16, shoal.Int8, shoal.Float16}
	long := 3*170_000 + 999
	if must(t, installGPU()); realGPU() {
		long = 30 << 20 // with less, a gather of two ranks is too short for a real GPU's blocks
	} else {
		t.Setenv("SHOAL_MAX_BLOCKS", "1")
	}
	for _, c := range []struct {
		size, bytes int
		registered  bool
	}{{3, long, false}, {2, long / 6, false}, {7, long / 7, false}, {3, long / 7, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			w := newWorldWith(t, onGPU, c.size, 3*c.bytes+1<<20)
			if c.registered {
				w.registerAll(t)
			}
			w.playExchanges(t, types, c.bytes)
		})
	}
}
