package test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// epilogueRoutes has the kernel that each gives a call whose rows are few and short.
var epilogueRoutes = []struct {
	algorithm shoal.Algorithm
	protocol  shoal.Protocol
	kernel    string
}{
	{shoal.DDAFlat, shoal.LL, "inline-one-shot"},
	{shoal.DDATree, shoal.LL, "inline-two-shot"},
	{shoal.DDATree, shoal.Simple, "two-shot"},
	{shoal.DDAFlat, shoal.Simple, "interpreter+epilogue"},
	{shoal.DDATree, shoal.LL128, "interpreter+epilogue"},
	{shoal.Ring, 0, ""}, // which gives way
}

// drawNorm returns a trial of at most so many elements.
func drawNorm(rng *rand.Rand, route, elements int) normTrial {
	tr := normTrial{Algorithm: epilogueRoutes[route].algorithm, Protocol: epilogueRoutes[route].protocol}
	tr.Type = normTypes[rng.IntN(len(normTypes))]
	tr.Hidden = []int{1 + rng.IntN(9), 1 + rng.IntN(3000), 128 * (1 + rng.IntN(24)), 4096, 8192, 16384}[rng.IntN(6)]
	for tr.Hidden > elements {
		tr.Hidden /= 4
	}
	tr.Rows = 1 + rng.IntN(1+elements>>(3*rng.IntN(2))/max(tr.Hidden, 256))
	return tr.drawOptions(rng)
}

func TestRMSNormMatchesTheOracle(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		sizes, rounds, elements := []int{1, 2, 3, 4, 7, 8, 11}, 2, 400_000
		if e == onGPU && realGPU() {
			sizes, rounds, elements = []int{1, 2, 3, 4, 5, 8}, 3, 2_000_000
		} else if e == onGPU {
			sizes, elements = []int{1, 2, 3, 4, 8, 9}, 40_000
		}
		for i, size := range sizes {
			t.Run(fmt.Sprint(size, " ranks"), func(t *testing.T) {
				w, rng := newWorldWith(t, e, size, 64<<20/max(size, 2)), rand.New(rand.NewPCG(scheduleSeed, uint64(size)))
				if e == onGPU && i%2 == 1 {
					w.registerAll(t)
				}
				for trial := range rounds * len(epilogueRoutes) {
					w.runEpilogue(t, drawNorm(rng, trial%len(epilogueRoutes), elements/max(size, 2)))
				}
			})
		}
	})
}

func TestRMSNormIsOneKernel(t *testing.T) {
	for _, size := range []int{2, 3, 8} {
		w, rng := newWorld(t, onGPU, size), rand.New(rand.NewPCG(scheduleSeed, uint64(size)))
		for _, route := range epilogueRoutes[:5] {
			for _, shape := range [][2]int{{0, 64}, {1, 1}, {1, 512}, {2, 203}} {
				tr := normTrial{Norm: reduce.Norm{Type: reduce.BFloat16, Hidden: shape[1]}, Rows: shape[0], Algorithm: route.algorithm, Protocol: route.protocol}
				if size == 8 && tr.Rows > 1 && !realGPU() {
					continue // the emulator has few blocks
				}
				if kernel := w.runEpilogue(t, tr.drawOptions(rng)); kernel != route.kernel {
					t.Errorf("%d ranks ran %+v with %s, want %s", size, tr, kernel, route.kernel)
				}
			}
		}
		must(t, w.close())
	}
}

func TestRMSNormFusesLongRowsAndManySlices(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	w, rng := newWorld(t, onGPU, 2), rand.New(rand.NewPCG(scheduleSeed, 0))
	for direct := range uint64(2) {
		for hidden, want := range map[int]string{4096: "two-shot", 16384: "two-shot", 16392: "interpreter+epilogue", 40_001: "interpreter+epilogue"} {
			tr := normTrial{Norm: reduce.Norm{Type: reduce.BFloat16, Hidden: hidden}, Rows: 200_000/hidden + 1, Algorithm: shoal.DDATree, Protocol: shoal.Simple}
			before := w.ranks[0].Stats().DirectCalls
			kernel := w.runEpilogue(t, tr.drawOptions(rng))
			if pulled := w.ranks[0].Stats().DirectCalls - before; kernel != want || kernel == "two-shot" && pulled != direct {
				t.Errorf("rows of %d ran with %s in %d direct calls, want %s and %d", hidden, kernel, pulled, want, direct)
			}
		}
		w.registerAll(t)
	}
}

func TestBiasMatchesTheOracle(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		for _, size := range []int{1, 3, 4} {
			w, rng := newWorld(t, e, size), rand.New(rand.NewPCG(scheduleSeed, uint64(size)))
			for _, route := range epilogueRoutes {
				tr := trial{Collective: plan.AllReduce, Algorithm: route.algorithm, Protocol: route.protocol}
				tr.Type = shoal.Type(rng.IntN(int(reduce.NumTypes)))
				tr = complete(rng, tr, size, 1<<19)
				tr.PreMultiply = false
				w.runEpilogue(t, biasTrial{tr})

				tr.Type, tr.Op = shoal.Type(normTypes[rng.IntN(len(normTypes))]), shoal.Sum
				w.runEpilogue(t, biasTrial{tr})
				tr.Count = 1 + rng.IntN(500)
				if kernel := w.runEpilogue(t, biasTrial{tr}); e == onGPU && size > 1 && route.kernel != "" && kernel != route.kernel {
					t.Errorf("%+v ran with %s, want %s", tr, kernel, route.kernel)
				}
			}
			must(t, w.close())
		}
	})
}

func init() { exercises["epilogues"] = playEpilogues }

func playEpilogues(m *member) error {
	rng := rand.New(rand.NewPCG(1, 22))
	for route := range 4 {
		norm := drawNorm(rng, route, 30_000)
		bias := biasTrial{trial{Collective: plan.AllReduce, Type: shoal.BFloat16, Count: 30_001, Algorithm: algorithms[route], Seed: rng.Uint64()}}
		for _, tr := range []epilogueTrial{norm, bias} {
			if _, err := m.tryEpilogue(tr, tr.stager(m.Size())); err != nil {
				return err
			}
		}
	}
	return nil
}

func TestEpiloguesOnEveryTransport(t *testing.T) {
	t.Run("hosts of GPUs", func(t *testing.T) { exerciseHosts(t, "epilogues", []int{2, 2}, onGPU) })
	t.Run("hosts without", func(t *testing.T) { exerciseHosts(t, "epilogues", []int{2, 1}, onHost) })
	t.Run("some ranks without", func(t *testing.T) { exerciseHosts(t, "epilogues", []int{2, 1}, onGPU, onHost) })
	t.Run("shared host memory", func(t *testing.T) {
		t.Setenv("NCCL_P2P_DISABLE", "1")
		newWorld(t, onGPU, 3).each(t, playEpilogues)
	})
	t.Run("stream waits", func(t *testing.T) {
		if realGPU() {
			t.Skip("a stream that waits would hold up the peers that share its context's queues")
		}
		t.Setenv("SHOAL_STREAM_WAITS", "1")
		newWorld(t, onGPU, 2).each(t, playEpilogues)
	})
	t.Run("windows on the host", func(t *testing.T) {
		newWorld(t, onHost, 3).each(t, func(m *member) (err error) {
			if m.memory, err = m.Alloc(background, shoal.Uint8, defaultMemory); err != nil {
				return err
			}
			return playEpilogues(m)
		})
	})
	for name, machine := range map[string]gpuMachine{"PCIe": twoSockets, "xGMI": mi300xMachine} {
		t.Run(name, func(t *testing.T) {
			w, _ := machine.open(t, 3, defaultMemory)
			w.each(t, playEpilogues)
		})
	}
}

// Nothing waits between the calls, so one's notes and slots must not disturb the next one's.
func TestRMSNormReplaysInAGraph(t *testing.T) {
	const size = 3
	rng, trials := rand.New(rand.NewPCG(scheduleSeed, 0)), make([]normTrial, 12)
	for i := range trials {
		route := epilogueRoutes[rng.IntN(4)]
		trials[i] = normTrial{Norm: reduce.Norm{Type: reduce.Float16, Hidden: 256 << rng.IntN(3)}, Rows: 1 + rng.IntN(2), Algorithm: route.algorithm, Protocol: route.protocol}
		trials[i] = trials[i].drawOptions(rng)
	}
	newWorld(t, onGPU, size).each(t, func(m *member) error {
		// Other data under the same seed, which keeps the buffers where they are.
		stageAll := func(round uint64) (stagings []staging, calls []func(...shoal.Option) error) {
			m.used = 0
			for _, tr := range trials {
				seed := tr.Seed
				tr.Seed += round
				s := tr.write(size)
				s.Seed = seed
				st, call := s.stage(m)
				stagings, calls = append(stagings, st), append(calls, call)
			}
			return stagings, calls
		}
		_, calls := stageAll(0)
		graph, err := m.device.Capture(m.stream, func() error { return (&replayable{calls: calls}).queue(m) })
		for round := uint64(1); round < 4 && err == nil; round++ {
			stagings, _ := stageAll(round)
			err = errors.Join(m.Barrier(background), m.device.Replay(graph, m.stream), m.Wait(background, m.stream))
			for _, st := range stagings {
				err = errors.Join(err, st.verify(m))
			}
		}
		return errors.Join(err, m.Barrier(background), m.device.DestroyGraph(graph))
	})
}

func zeros(m *member, t shoal.Type, count int) shoal.Buffer {
	return m.place(t, make([]byte, count*t.Size()))
}

// plainNorm returns good arguments, for 4 rows of 64.
func plainNorm(m *member) (dst, src shoal.Buffer, norm shoal.RMSNorm) {
	rows := func() shoal.Buffer { return zeros(m, shoal.BFloat16, 256) }
	return rows(), rows(), shoal.RMSNorm{Residual: rows(), NewResidual: rows(), Weight: zeros(m, shoal.BFloat16, 64), Epsilon: 1e-6}
}

type normChange func(m *member, dst *shoal.Buffer, norm *shoal.RMSNorm)

func TestEpiloguesThatDifferAreAMismatch(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		for text, change := range map[string]normChange{
			"rows of 32":         func(_ *member, _ *shoal.Buffer, n *shoal.RMSNorm) { n.Weight = n.Weight.Sub(0, 32) },
			"epsilon 1e-05":      func(_ *member, _ *shoal.Buffer, n *shoal.RMSNorm) { n.Epsilon = 1e-5 },
			"and offset weights": func(_ *member, _ *shoal.Buffer, n *shoal.RMSNorm) { n.OffsetWeight = true },
			"sum, RMSNorm":       func(_ *member, _ *shoal.Buffer, n *shoal.RMSNorm) { n.Residual = shoal.Buffer{} },
			"a scale for each 16": func(m *member, dst *shoal.Buffer, n *shoal.RMSNorm) {
				*dst, n.Scales, n.Group = zeros(m, shoal.Float8E4M3, 256), zeros(m, shoal.Float32, 16), 16
			},
		} {
			w := newWorld(t, e, 3)
			for _, err := range w.try(func(m *member) error {
				dst, src, norm := plainNorm(m)
				if m.Rank() == 1 {
					change(m, &dst, &norm)
				}
				return m.AllReduceRMSNorm(background, dst, src, norm)
			}) {
				failure, _ := errors.AsType[*shoal.Error](err)
				if !errors.Is(err, shoal.ErrMismatch) || len(failure.Culprits) != 1 || !strings.Contains(failure.Culprits[0].Call, text) {
					t.Errorf("%v does not blame one rank for %q", err, text)
				}
			}
			must(t, w.close())
		}
	})
}

func TestBadEpiloguesAreRefused(t *testing.T) {
	m := newWorld(t, onHost, 1).ranks[0]
	fp8 := func(dst *shoal.Buffer) { *dst = zeros(m, shoal.Float8E4M3, 256) }
	for text, change := range map[string]normChange{
		"weight has 0 elements":              func(_ *member, _ *shoal.Buffer, n *shoal.RMSNorm) { n.Weight = shoal.Buffer{} },
		"no whole number of rows":            func(_ *member, _ *shoal.Buffer, n *shoal.RMSNorm) { n.Weight = n.Weight.Sub(0, 60) },
		"weight is 64 x float16":             func(_ *member, _ *shoal.Buffer, n *shoal.RMSNorm) { n.Weight = n.Weight.As(shoal.Float16) },
		"residual is 64 x bfloat16":          func(_ *member, _ *shoal.Buffer, n *shoal.RMSNorm) { n.Residual = n.Weight },
		"new residual is missing":            func(_ *member, _ *shoal.Buffer, n *shoal.RMSNorm) { n.NewResidual = shoal.Buffer{} },
		"epsilon is NaN":                     func(_ *member, _ *shoal.Buffer, n *shoal.RMSNorm) { n.Epsilon = float32(math.NaN()) },
		"and the new residual overlap":       func(_ *member, dst *shoal.Buffer, n *shoal.RMSNorm) { *dst = n.NewResidual },
		"and the weight overlap":             func(_ *member, dst *shoal.Buffer, n *shoal.RMSNorm) { n.Weight = dst.Sub(0, 64) },
		"scales are for a result of":         func(_ *member, _ *shoal.Buffer, n *shoal.RMSNorm) { n.Scale = zeros(m, shoal.Float32, 1) },
		"needs either a given scale":         func(_ *member, dst *shoal.Buffer, _ *shoal.RMSNorm) { fp8(dst) },
		"is 3 x float32; pass 4 x float32":   func(_ *member, dst *shoal.Buffer, n *shoal.RMSNorm) { fp8(dst); n.Scales = zeros(m, shoal.Float32, 3) },
		"a group of 24 cannot share a scale": func(_ *member, dst *shoal.Buffer, n *shoal.RMSNorm) { fp8(dst); n.Scales, n.Group = n.Weight, 24 },
	} {
		dst, src, norm := plainNorm(m)
		change(m, &dst, &norm)
		err := m.AllReduceRMSNorm(background, dst, src, norm)
		if wantText(t, err, text); !errors.Is(err, shoal.ErrInvalid) {
			t.Errorf("%v is not ErrInvalid", err)
		}
	}
	dst, src, norm := plainNorm(m)
	wantText(t, m.AllReduceWithBias(background, dst, src, dst, shoal.Sum), "the bias overlaps the destination")
	if allocations := testing.AllocsPerRun(10, func() { must(t, m.AllReduceRMSNorm(background, dst, src, norm)) }); allocations != 0 {
		t.Errorf("a good call made %v allocations", allocations)
	}
}

func TestEpiloguesAreRefusedWhileSuspended(t *testing.T) {
	newWorld(t, onGPU, 2).each(t, func(m *member) error {
		dst, src, norm := plainNorm(m)
		if err := m.Suspend(background); err != nil {
			return err
		}
		for _, err := range []error{m.AllReduceRMSNorm(background, dst, src, norm), m.AllReduceWithBias(background, dst, src, norm.Residual, shoal.Sum)} {
			if !errors.Is(err, shoal.ErrInvalid) || !strings.Contains(err.Error(), "suspended") {
				return errors.Join(errors.New("a call while suspended was not refused"), err)
			}
		}
		return errors.Join(m.Resume(background), m.AllReduceRMSNorm(background, dst, src, norm))
	})
}
