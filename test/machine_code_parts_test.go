package test

import (
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// The parts of TestEveryKernelAsMachineCode. They are many short calls, chosen to reach many instructions.

// sampleTypes has one for each module of arithmetic.
var sampleTypes = []shoal.Type{shoal.Float32, shoal.Float16, shoal.BFloat16, shoal.Int64}

// sweep runs every plan and protocol for so many turns, and those that reduce for each type.
func (w *world) sweep(t *testing.T, types []shoal.Type, turns int) {
	size := len(w.ranks)
	rng := rand.New(rand.NewPCG(scheduleSeed, uint64(size)))
	for tr := range combinations {
		for i := range len(types) * turns {
			if tr.Type = types[i/turns]; i < turns || tr.Collective.Reduces() {
				w.run(t, vary(rng, tr, size, i%turns))
			}
		}
	}
}

// vary makes even turns plain sums or averages of aligned buffers, for which kernels have loops of their own.
func vary(rng *rand.Rand, tr trial, size, turn int) trial {
	tr = complete(rng, tr, size, 1<<20)
	tr.Count = 1 + rng.IntN(20_000/max(tr.Collective.Parts(size))>>(3*rng.IntN(2)))/tr.Type.Size()
	if turn%2 == 0 {
		tr.Misaligned, tr.Varying, tr.PreMultiply = 0, false, false
	} else if tr.Collective == plan.ReduceScatter {
		tr.Varying = size%2 == 0
	}
	if tr.Collective.Reduces() && (turn%2 == 0 || rng.IntN(4) != 0) {
		tr.Op, tr.PreMultiply = []shoal.Op{shoal.Sum, shoal.Avg}[rng.IntN(2)], false
	}
	return tr
}

// everyOperation yields an all-reduce for each type and operation. The salt varies their plans and protocols.
func everyOperation(salt int) iter.Seq[trial] {
	return func(yield func(trial) bool) {
		for kind := range shoal.Type(reduce.NumTypes) {
			for i, op := range opsOf(kind) {
				tr := trial{Collective: plan.AllReduce, Type: kind, Op: op, Count: 1099 / kind.Size(), Seed: uint64(100*salt + i)}
				tr.Algorithm, tr.Protocol = algorithms[(i+salt)%2], protocols[(i+int(kind))%3]
				if tr.PreMultiply = op == shoal.Sum && salt%2 == 1; !yield(tr) {
					return
				}
			}
		}
	}
}

// Kernels have code of their own for 2, 4 and 8 ranks, and an average of 3 needs a division.
func playEveryArithmetic(t *testing.T) {
	eightGPUs(t)
	for _, size := range []int{2, 3, 4, 8} {
		t.Run(fmt.Sprint(size, " ranks"), func(t *testing.T) {
			w := newSpreadWorld(t, size)
			w.sweep(t, sampleTypes, 2-size/8)
			for tr := range everyOperation(size) {
				w.run(t, tr)
			}
			// The inline kernel of the other collectives has code of its own for 8-bit floats.
			w.run(t, trial{Collective: plan.Reduce, Algorithm: shoal.DDAFlat, Protocol: shoal.LL, Type: shoal.Float8E4M3, Op: shoal.Avg, Count: 259, Root: 1})
			if w.playFusedSums(t); size == 3 {
				w.playExchanges(t, sampleTypes, 140_000)
			}
			w.registerAll(t)
			w.playDirectCalls(t)
		})
	}
}

// playFusedSums gives the fused kernels each type in whole packs, with a tail and misaligned, which a sweep does only by luck.
func (w *world) playFusedSums(t *testing.T) {
	for _, tr := range []trial{
		{Collective: plan.ReduceScatter, Algorithm: shoal.DDAFlat, Protocol: shoal.LL},
		{Collective: plan.AllGather, Algorithm: shoal.DDAFlat, Protocol: shoal.LL},
		{Collective: plan.AllReduce, Algorithm: shoal.DDAFlat, Protocol: shoal.LL},
		{Collective: plan.AllReduce, Algorithm: shoal.DDATree, Protocol: shoal.LL},
		{Collective: plan.AllReduce, Algorithm: shoal.DDATree, Protocol: shoal.Simple},
	} {
		for i := range 4 * len(sampleTypes) {
			tr.Type, tr.Count, tr.Seed = sampleTypes[i/4], 256+3*(i%2), scheduleSeed+uint64(i)
			tr.Misaligned = []uint64{0, 0, 0, 0b0110}[i%4]
			if tr.Collective.Reduces() {
				tr.Op = []shoal.Op{shoal.Sum, shoal.Avg}[i/2%2]
			}
			w.run(t, tr)
		}
	}
	for _, kind := range sampleTypes[:3] { // so long that a thread of the inline kernels has several packs
		for algorithm, owners := range map[shoal.Algorithm]int{shoal.DDAFlat: 1, shoal.DDATree: len(w.ranks)} {
			w.run(t, trial{Collective: plan.AllReduce, Algorithm: algorithm, Protocol: shoal.LL, Type: kind, Count: owners * 20 << 10 / kind.Size(), Seed: scheduleSeed})
		}
	}
}

// playDirectCalls are just long enough for two blocks to go straight between registered buffers.
func (w *world) playDirectCalls(t *testing.T) {
	for i, kind := range sampleTypes {
		for _, c := range []plan.Collective{plan.AllReduce, plan.ReduceScatter, plan.AllGather, plan.AllToAll, plan.Broadcast} {
			if i > 0 && !c.Reduces() {
				continue
			}
			tr := trial{Collective: c, Protocol: shoal.Simple, Type: kind, Count: 200_000 / kind.Size() / max(c.Parts(len(w.ranks))) &^ 7, Seed: scheduleSeed}
			if c == plan.AllReduce {
				tr.Algorithm = shoal.DDATree
			}
			if c == plan.AllReduce || len(w.ranks) == 3 && !c.Reduces() { // a tail, or parts that are not aligned
				tr.Count++
			}
			if c.Reduces() {
				tr.Op = shoal.Avg
			}
			must(t, w.ranks[0].wantDirect(1, func() error { _, err := w.attempt(tr); return err }))
		}
	}
}

// playEveryFamily has all that one host runs, apart from the plain collectives.
func playEveryFamily(t *testing.T, size int) {
	t.Setenv("NCCL_CTA_POLICY", "2")
	eightGPUs(t, func(o *emulator.Options) { o.Threads = max(128, 512*(size/8)) }) // so that short rows too fill the blocks of few ranks
	w, rng := newSpreadWorld(t, size), rand.New(rand.NewPCG(scheduleSeed, uint64(size)))
	w.each(t, func(m *member) error { return addAsThePlanDoes(m, shoal.Tree) })
	w.each(t, func(m *member) error {
		var group shoal.Group
		m.used = 0
		check, err := postAll(m, &group, []int{150_015, 0, 30, 31, 28, 15})
		return errors.Join(err, group.Run(background), check(), m.passAround(150_014, 0), m.passAround(5003, 0), m.swapWithAll(5003, 3))
	})
	w.playFusedGroup(t, rng, 32, 16<<10)
	w.playFusedGroup(t, rng, 32, 512) // which has flags
	w.playFusedGroup(t, rng, 8, 1<<20)
	for _, c := range compressibleCollectives {
		for i := range len(compressions) * len(compressibleTypes) {
			s := drawSqueeze(rng, c, 3000)
			s.Compression, s.Type = compressions[i%len(compressions)], compressibleTypes[i/len(compressions)]
			w.squeeze(t, s)
		}
	}
	w.each(t, func(m *member) error { return checkPutsBetweenGPUs(m, 1, 1+8/size) }) // whose lists are short and long
	w.each(t, func(m *member) error { return checkZeroCTA(m, scheduleSeed, 1) })
	w.playExperts(t, fusedExperts)
	t.Setenv("SHOAL_MAX_BLOCKS", "8") // or the inline kernels would have no room for a row of each rank
	w = newSpreadWorld(t, size)
	w.playEpilogues(t, rng)
	w.registerAll(t)
	w.playEpilogues(t, rng)
}

// playExperts has short rows, and then rows that fill the kernels' unrolled loops, which their seeds send as each 8-bit float too.
func (w *world) playExperts(t *testing.T, kernel string) {
	w.each(t, func(m *member) error { return playManyExperts(m, 3+48/(m.Size()*m.Size()), kernel) })
	for seed := 0; seed < 12 && len(w.ranks) < 4; seed++ {
		config := shoal.ExpertConfig{Experts: 2 * len(w.ranks), TopK: 2 + 7*(seed%2), Hidden: 2048, Type: sampleTypes[seed/4], MaxTokens: 5}
		if seed%4 == 2 { // more than travel with flags
			config.MaxTokens = 19
		}
		config.MaxRows = len(w.ranks) * config.MaxTokens * config.TopK
		w.each(t, func(m *member) error { return playExperts(m, uint64(4*seed), config, kernel) })
	}
}

func (w *world) playEpilogues(t *testing.T, rng *rand.Rand) {
	for _, kind := range normTypes {
		for route := range 4 {
			for turn := range 8 {
				tr := drawNorm(rng, route, 16_000/len(w.ranks))
				if tr.Type = kind; route < 2 && turn%2 == 0 { // few enough for the inline kernels
					tr.Rows, tr.Hidden = 1+rng.IntN(8), min(tr.Hidden, 512)
				} else if turn%4 == 1 { // rows that are longer than a block takes at once
					tr.Rows, tr.Hidden = 1+rng.IntN(2), 2048<<rng.IntN(3)
				}
				w.runEpilogue(t, tr.drawOptions(rng))
			}
			tr := trial{Collective: plan.AllReduce, Algorithm: epilogueRoutes[route].algorithm, Protocol: epilogueRoutes[route].protocol}
			tr.Type, tr.Count, tr.Seed = shoal.Type(kind), 1+rng.IntN(500), rng.Uint64()
			w.runEpilogue(t, biasTrial{tr})
		}
	}
	for kind := range shoal.Type(reduce.NumTypes) {
		tr := complete(rng, trial{Collective: plan.AllReduce, Type: kind}, len(w.ranks), 8<<10)
		tr.PreMultiply = false
		w.runEpilogue(t, biasTrial{tr})
	}
}

// narrowBlocks have two warps, which short rows fill.
func narrowBlocks(o *emulator.Options) { o.Threads = 128 }

// The inline kernels have a copy of the epilogue for each type, number of ranks, number of packs that a thread holds, and alignment.
func playInlineRows(t *testing.T) {
	const segmentBytes = 1 << 10 // a pack for each lane of a warp
	eightGPUs(t, narrowBlocks)
	for _, c := range []struct {
		blocks, rows int
		segments     [2][]int // of a row, in the one-shot and the two-shot kernel
	}{
		{2, 3, [2][]int{{1, 4}, {1, 4, 8}}}, // a block takes whole rows in turn
		{8, 1, [2][]int{{4}, {5}}},          // a row is spread over blocks
	} {
		t.Setenv("SHOAL_MAX_BLOCKS", fmt.Sprint(c.blocks))
		for _, size := range []int{2, 4, 8} {
			w, rng := newSpreadWorld(t, size), rand.New(rand.NewPCG(scheduleSeed, uint64(size)))
			for route, lengths := range c.segments {
				for _, segments := range lengths {
					for _, kind := range normTypes {
						hidden := segments * segmentBytes / kind.Size()
						w.playEveryEpilogue(t, rng, route, kind, c.rows, hidden)
						if size == 8 {
							w.playEveryEpilogue(t, rng, route, kind, c.rows, hidden-1)
						}
					}
				}
			}
			must(t, w.close())
		}
	}
}

// playEveryEpilogue runs a bias and each scaling on one of the epilogueRoutes.
func (w *world) playEveryEpilogue(t *testing.T, rng *rand.Rand, route int, kind reduce.Type, rows, hidden int) {
	r := epilogueRoutes[route]
	trials := []epilogueTrial{biasTrial{trial{
		Collective: plan.AllReduce, Algorithm: r.algorithm, Protocol: r.protocol, Type: shoal.Type(kind), Count: rows * hidden, Seed: rng.Uint64(),
	}}}
	for _, scaling := range []reduce.Scaling{reduce.NoScale, reduce.GivenScale, reduce.RowScale, reduce.GroupScale} {
		tr := normTrial{Norm: reduce.Norm{Type: kind, Hidden: hidden}, Rows: rows, Algorithm: r.algorithm, Protocol: r.protocol}
		trials = append(trials, tr.drawOptionsWith(rng, scaling))
	}
	for _, tr := range trials {
		if kernel := w.runEpilogue(t, tr); kernel != r.kernel {
			t.Errorf("%d ranks ran %+v with %s, want %s", len(w.ranks), tr, kernel, r.kernel)
		}
	}
}

// A copy has code of its own for each word of a pack at which its source or its target may start.
func playShifts(t *testing.T) {
	eightGPUs(t, narrowBlocks)
	t.Setenv("SHOAL_MAX_BLOCKS", "8") // short transfers need a block each
	for _, size := range []int{2, 3, 8} {
		w := newSpreadWorld(t, size)
		for _, skew := range []int{0, 1, 6, 11, 14} {
			for _, more := range [][]int{nil, {20_001}, {20_001, 0, 1, 2, 7, 8, 15, 16}} { // for the kernels of short, few and many transfers
				w.each(t, func(m *member) error { return m.swapWithAll(5003, skew, more...) })
			}
			for _, kind := range sampleTypes {
				w.run(t, trial{
					Collective: plan.AllReduce, Algorithm: shoal.DDATree, Protocol: shoal.Simple, Type: kind, Count: size * 5003 / kind.Size(),
					InPlace: 0b10, Misaligned: 0b11, Seed: uint64(skew),
				})
			}
		}
		if size == 3 {
			w.exchangeEveryOperation(t)
		}
		must(t, w.close())
	}
}

// Without a path between GPUs, windows go through the proxy and experts through collectives.
func playOverTheNetwork(t *testing.T) {
	t.Setenv("NCCL_P2P_DISABLE", "1")
	t.Setenv("NCCL_SHM_DISABLE", "1")
	eightGPUs(t)
	w := newSpreadWorld(t, 3)
	w.playAccesses(t, 1, "network")
	w.playExperts(t, expertsInSteps)
}

func playWithStreamWaits(t *testing.T) {
	t.Setenv("SHOAL_STREAM_WAITS", "1")
	eightGPUs(t)
	w := newSpreadWorld(t, 3)
	w.sweep(t, []shoal.Type{shoal.Float16, shoal.Int32}, 2)
	for tr := range everyOperation(1) {
		w.run(t, tr)
	}
	w.each(t, exchangeLetters)
	w.each(t, func(m *member) error { return checkPutsBetweenGPUs(m, scheduleSeed, 1) })
	w.squeeze(t, drawSqueeze(rand.New(rand.NewPCG(scheduleSeed, 0)), plan.AllReduce, 100))
}

// The sleep lets the others' waits grow long enough to be shown to the host. If it is too short, only fewer instructions run.
func playWithALateRank(t *testing.T) {
	const lateness = 80 * time.Millisecond
	eightGPUs(t)
	for _, kind := range sampleTypes {
		for _, algorithm := range algorithms[:2] {
			for _, protocol := range protocols {
				w := newSpreadWorld(t, 2) // a new one, since one that has seen a long wait sends a kernel ahead to do the waiting
				w.each(t, func(m *member) error {
					tr := trial{Collective: plan.AllReduce, Algorithm: algorithm, Protocol: protocol, Type: kind, Count: 64}
					err := m.play(tr) // which connects
					time.Sleep(time.Duration(m.Rank()) * lateness)
					return errors.Join(err, m.play(tr))
				})
				must(t, w.close())
			}
		}
	}
	// So does a long call.
	w := newWorldOnGPUs(t, 20<<20, 0, 1)
	w.run(t, trial{Collective: plan.Broadcast, Type: shoal.Int64, Count: 2 << 20, InPlace: 3})
	for direct := range uint64(2) {
		w.each(t, func(m *member) error {
			err := m.passAround(1<<20, direct)
			time.Sleep(time.Duration(m.Rank()) * lateness)
			err = errors.Join(err, m.passAround(1<<20, direct))
			var group shoal.Group
			time.Sleep(time.Duration(m.Rank()) * lateness)
			check, postErr := postAll(m, &group, append(make([]int, 20), 300_000))
			return errors.Join(err, postErr, group.Run(background), check())
		})
		if direct == 0 {
			w.registerAll(t)
		}
	}
}

func playOnSeveralHosts(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "4")
	exerciseCluster(t, "arithmetic", 2, 4)
	exerciseCluster(t, "arithmetic", 3, 2)
	exerciseCluster(t, "formats", 2, 2)
}

func init() {
	exercises["arithmetic"], exercises["formats"] = playArithmeticAcrossHosts, playFormatsAcrossHosts
}

func playFormatsAcrossHosts(m *member) error {
	host := m.onHostMemory()
	for _, compression := range compressions {
		for i := range 2 * len(compressibleTypes) {
			s := squeeze{Collective: plan.AllReduce, Compression: compression, Type: compressibleTypes[i/2], Count: 1024 + i%2, Skew: i % 2, Seed: uint64(i)}
			if s.Op = shoal.Avg; i%2 == 0 {
				s.Op = shoal.Sum
			}
			if err := s.compareEngines(m, host); err != nil {
				return err
			}
		}
	}
	return nil
}

func playArithmeticAcrossHosts(m *member) error {
	rng := rand.New(rand.NewPCG(1, 23))
	for range 2 {
		for _, tr := range []trial{
			{Collective: plan.AllReduce, Algorithm: shoal.Ring}, {Collective: plan.AllReduce, Algorithm: shoal.Tree},
			{Collective: plan.AllGather, Algorithm: shoal.Ring}, {Collective: plan.ReduceScatter, Algorithm: shoal.Ring},
		} {
			for i := range 3 * len(sampleTypes) {
				tr.Type = sampleTypes[i/3]
				next := vary(rng, tr, m.Size(), i%3)
				next.Varying, next.PreMultiply = false, false
				if err := m.playAs(next, "two-shot"); err != nil {
					return err
				}
			}
		}
		if _, err := m.register(m.memory); err != nil {
			return err
		}
	}
	for tr := range everyOperation(0) {
		tr.Algorithm, tr.Protocol = shoal.Tree, 0
		if err := m.playAs(tr, "two-shot"); err != nil {
			return err
		}
	}
	return nil
}
