package test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"pgregory.net/rapid"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

var (
	collectives = []plan.Collective{
		plan.AllReduce, plan.AllGather, plan.ReduceScatter, plan.Broadcast, plan.Reduce, plan.AllToAll, plan.Gather, plan.Scatter,
	}
	algorithms = []shoal.Algorithm{shoal.DDAFlat, shoal.DDATree, shoal.Ring, shoal.Tree}
	protocols  = []shoal.Protocol{shoal.LL, shoal.LL128, shoal.Simple}
)

func rankCounts(e engine) []int {
	switch {
	case e == onHost:
		return []int{1, 2, 3, 4, 5, 6, 7, 8, 13, 32, 64}
	case realGPU():
		return []int{1, 2, 3, 4, 5, 6, 7, 8}
	default:
		return []int{1, 2, 3, 4, 5, 7, 8, 11}
	}
}

func opsOf(t shoal.Type) (ops []shoal.Op) {
	for op := range reduce.NumOps {
		if op.AppliesTo(reduce.Type(t)) {
			ops = append(ops, shoal.Op(op))
		}
	}
	return ops
}

// complete draws the rest of a trial. Its data, over all ranks, is about `budget` bytes at most.
func complete(rng *rand.Rand, tr trial, size, budget int) trial {
	tr.Seed, tr.InPlace, tr.Misaligned = rng.Uint64(), rng.Uint64(), rng.Uint64()&rng.Uint64()&rng.Uint64()
	if tr.Collective.Rooted() {
		tr.Root = rng.IntN(size)
	}
	if ops := opsOf(tr.Type); tr.Collective.Reduces() {
		tr.Op = ops[rng.IntN(len(ops))*rng.IntN(2)] // half are sums
		tr.PreMultiply = tr.Op == shoal.Sum && rng.IntN(4) == 0
	}
	inParts, outParts := tr.Collective.Parts(size)
	if c := tr.Collective; c == plan.AllGather || c == plan.ReduceScatter || c == plan.AllToAll {
		tr.Varying, tr.LayoutOnDevice = rng.IntN(3) == 0, rng.IntN(2) == 0
	}
	most := min(budget/size, defaultMemory/3) / max(inParts, outParts) / tr.Type.Size()
	tr.Count = rng.IntN(1 + most>>[]int{0, 0, 2, 4, 7, 10, 30}[rng.IntN(7)])
	return tr
}

func dataBudget(e engine) int {
	if e == onGPU && realGPU() {
		return 8 << 20
	}
	return 1 << 20
}

func (o outcome) checkChoice(t failer) {
	t.Helper()
	want := shoal.Choice{Algorithm: o.Algorithm, Protocol: o.Protocol}
	if !plan.Applies(o.Collective, plan.Algorithm(o.Algorithm)) {
		want.Algorithm = shoal.DDAFlat
	}
	if o.Algorithm != 0 && o.choice.Algorithm != want.Algorithm || o.Protocol != 0 && o.choice.Protocol != want.Protocol {
		t.Fatalf("%+v ran as %v", o.trial, o.choice)
	}
}

// Every collective, algorithm and protocol meets every rank count, and over the rank counts, every type.
func TestEveryCombination(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		sizes := rankCounts(e)
		for i, size := range sizes {
			t.Run(fmt.Sprint(size, " ranks"), func(t *testing.T) {
				w, rng := newWorld(t, e, size), rand.New(rand.NewPCG(scheduleSeed, uint64(size)))
				if e == onGPU && i%2 == 0 {
					w.registerAll(t)
				}
				for tr := range combinations {
					for kind := i; kind < int(reduce.NumTypes); kind += len(sizes) {
						tr.Type = shoal.Type((kind + int(tr.Seed)) % int(reduce.NumTypes))
						o := w.run(t, complete(rng, tr, size, dataBudget(e)/2))
						o.checkChoice(t)
						o.checkTraffic(t)
					}
				}
			})
		}
	})
}

// combinations numbers its trials in their seeds.
func combinations(yield func(trial) bool) {
	number := uint64(0)
	for _, c := range collectives {
		for _, a := range algorithms {
			for _, p := range protocols {
				number++
				if plan.Applies(c, plan.Algorithm(a)) && !yield(trial{Collective: c, Algorithm: a, Protocol: p, Seed: number}) {
					return
				}
			}
		}
	}
}

// Inputs hold NaNs, infinities, denormals and signed zeros, and the result must match bit for bit.
func TestAllReduceArithmetic(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		for _, size := range []int{1, 2, 3, 8} {
			w := newWorld(t, e, size)
			for kind := range shoal.Type(reduce.NumTypes) {
				for i, op := range opsOf(kind) {
					tr := trial{Collective: plan.AllReduce, Type: kind, Op: op, Count: 4099 / kind.Size(), Seed: scheduleSeed + uint64(i)}
					tr.Algorithm, tr.Protocol = shoal.DDATree, shoal.Simple
					w.run(t, tr)
					tr.Algorithm, tr.Protocol = shoal.DDAFlat, protocols[(i+size)%len(protocols)]
					w.run(t, tr)
				}
			}
			must(t, w.close())
		}
	})
}

// Calls of every kind follow each other on the same links, with and without a choice of their own.
func TestRandomSequences(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		pool := worlds{t: t, engine: e}
		rapid.Check(t, func(t *rapid.T) {
			size := rapid.SampledFrom(rankCounts(e)).Draw(t, "ranks")
			w, rng := pool.get(size), rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
			for range rapid.IntRange(1, 3).Draw(t, "calls") {
				o := w.run(t, complete(rng, trial{
					Collective: rapid.SampledFrom(collectives).Draw(t, "collective"),
					Algorithm:  shoal.Algorithm(rapid.IntRange(0, int(shoal.Tree)).Draw(t, "algorithm")),
					Protocol:   shoal.Protocol(rapid.IntRange(0, int(shoal.Simple)).Draw(t, "protocol")),
					Type:       shoal.Type(rapid.IntRange(0, int(reduce.NumTypes)-1).Draw(t, "type")),
				}, size, dataBudget(e)))
				o.checkChoice(t)
				o.checkTraffic(t)
			}
		})
	})
}

// With one block a rank, every pipeline runs long enough to go round its slots many times.
func TestLongPipelines(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "1")
	bothEngines(t, func(t *testing.T, e engine) {
		w := newWorld(t, e, 3)
		for tr := range combinations {
			tr.Type, tr.Count, tr.InPlace = shoal.Float32, 20011, 0b010
			if inParts, outParts := tr.Collective.Parts(3); tr.Protocol == shoal.Simple {
				tr.Count = 330_007 / max(inParts, outParts)
			}
			if tr.Collective.Rooted() {
				tr.Root = 1
			}
			w.run(t, tr).checkTraffic(t)
		}
	})
}

func TestEveryRankCount(t *testing.T) {
	for size := 1; size <= 64; size++ {
		// The verifier proves the plans of every count, so large counts are sampled.
		if size > 17 && size%16 > 1 && size != 63 && os.Getenv("SHOAL_TEST_HUGE") == "" {
			continue
		}
		w := newWorldWith(t, onHost, size, 1<<16)
		for _, a := range algorithms {
			w.run(t, trial{Collective: plan.AllReduce, Algorithm: a, Type: shoal.BFloat16, Op: shoal.Avg, Count: 301 + size, InPlace: 0x55})
		}
		w.each(t, func(m *member) error { return m.Barrier(background) })
		if scratch := w.ranks[0].Stats().ScratchBytes; scratch > 64<<20 {
			t.Errorf("%d ranks hold %d bytes of scratch each", size, scratch)
		}
		must(t, w.close())
	}
}
