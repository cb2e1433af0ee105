package test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/shoal/shoal"
)

const fusedExperts, expertsInSteps = "experts", "experts-in-steps"

func init() {
	exercises["experts"] = func(m *member) error {
		if err := playManyExperts(m, 4, expertsInSteps); err != nil || m.Size() != 3 {
			return err
		}
		return replayExperts(m)
	}
}

func TestExpertsMatchTheReference(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		rounds := 12
		if testing.Short() || e == onGPU && !realGPU() {
			rounds = 4
		}
		worlds := worlds{t: t, engine: e}
		for _, size := range []int{1, 2, 4, 5} {
			worlds.get(size).each(t, func(m *member) error { return playManyExperts(m, rounds, fusedExperts) })
		}
	})
}

// Long rows make a block take many rounds, and many tokens make it sort in several tiles. The last has the most
// entries that travel with flags.
func TestExpertsWithLongRowsAndManyTokens(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	bothEngines(t, func(t *testing.T, e engine) {
		w := newWorldWith(t, e, 2, 96<<20)
		for seed, config := range []shoal.ExpertConfig{
			{Experts: 64, TopK: 10, Hidden: 8192, Type: shoal.Float32, MaxTokens: 18},
			{Experts: 2048, TopK: 6, Hidden: 8, Type: shoal.BFloat16, MaxTokens: 700},
			{Experts: 64, TopK: 32, Hidden: 640, Type: shoal.Float16, MaxTokens: 16},
		} {
			w.each(t, func(m *member) error { return playExperts(m, uint64(4*seed+2), config, fusedExperts) })
		}
	})
}

// Ranks need not agree on it, so the last keeps its outputs in ordinary memory.
func TestACombineReadsRegisteredOutputsInPlace(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	newWorld(t, onGPU, 3).each(t, func(m *member) error {
		memory, err := m.Alloc(background, shoal.Uint8, 64<<20)
		if err != nil {
			return err
		}
		ordinary := m.memory
		defer func() { m.memory = ordinary }()
		if m.Rank() < 2 {
			m.memory = memory
		}
		err = playManyExperts(m, 4, fusedExperts)
		if direct := m.Stats().DirectCalls; err != nil || (direct > 0) != (m.Rank() < 2) {
			return errors.Join(err, fmt.Errorf("%d calls were direct", direct))
		}
		// Rows with flags are always copied.
		before, single := m.Stats().DirectCalls, smallExperts
		m.memory, single.MaxTokens, single.MaxRows = memory, 1, 12
		if err := playExperts(m, 4, single, fusedExperts); err != nil || m.Stats().DirectCalls != before {
			return cmp.Or(err, errors.New("the rows of one token had no flags"))
		}
		return playExperts(m, 2, shoal.ExpertConfig{Experts: 48, TopK: 10, Hidden: 4096, Type: shoal.Float32, MaxTokens: 19}, fusedExperts)
	})
}

func TestExpertsReplayWithNewRouting(t *testing.T) { newWorld(t, onGPU, 3).each(t, replayExperts) }

// suspendExperts suspends between a dispatch and its combine, and then between a capture and its replay.
func suspendExperts(m *member) error {
	config := smallExperts
	config.Hidden, config.MaxTokens = 1024, 20
	without := 0
	suspend := func(meanwhile func() error) error {
		if err := m.Suspend(background); err != nil {
			return err
		}
		held := m.Stats().ScratchBytes
		if without = cmp.Or(without, held); held > without+8<<10 {
			return fmt.Errorf("a suspended rank holds %d bytes, and %d without experts", held, without)
		}
		return cmp.Or(meanwhile(), m.Resume(background))
	}
	if err := suspend(func() error { return nil }); err != nil {
		return err
	}
	experts, err := m.NewExperts(background, config)
	if err != nil {
		return err
	}
	p, on := newExpertPass(m, experts, drawExpertBatch(1, config, 2, someDropped, 20, 3)), shoal.OnStream(m.stream)
	refused := func() error {
		if err := p.combine(); !errors.Is(err, shoal.ErrInvalid) {
			return fmt.Errorf("a combine on a suspended communicator gave %w", err)
		}
		return nil
	}
	if err := cmp.Or(p.dispatch(), suspend(refused), p.combine(), p.backward(), p.check()); err != nil {
		return err
	}
	graph, err := m.device.Capture(m.stream, func() error { return cmp.Or(p.dispatch(on), p.combine(on), p.backward(on)) })
	if err != nil {
		return err
	}
	p.load(drawExpertBatch(2, config, 2, spreadEvenly, 20, 3))
	return cmp.Or(suspend(refused), m.inStep(func() error { return m.device.Replay(graph, m.stream) }), p.check(),
		m.Barrier(background), m.device.DestroyGraph(graph), suspend(func() error { return experts.Close(background) }))
}

func TestSuspendFreesTheBuffersOfExperts(t *testing.T) {
	t.Run("fused", func(t *testing.T) { newWorld(t, onGPU, 2).each(t, suspendExperts) })
	t.Run("steps", func(t *testing.T) {
		t.Setenv("NCCL_P2P_DISABLE", "1")
		newWorld(t, onGPU, 2).each(t, suspendExperts)
	})
}

func TestExpertsOnUsersMachines(t *testing.T) {
	for name, c := range map[string]struct {
		machine gpuMachine
		kernel  string
	}{
		"nvlink": {nvLinkMachine, fusedExperts}, "mi300x": {mi300xMachine, fusedExperts},
		"pcie": {gpuMachine{topology: pcieTree(1, 1, 4), target: "sm_89", link: overPCIe}, fusedExperts}, "no p2p": {consumerCards, expertsInSteps},
	} {
		t.Run(name, func(t *testing.T) {
			w, _ := c.machine.open(t, 4, defaultMemory)
			w.each(t, func(m *member) error { return playManyExperts(m, 4, c.kernel) })
		})
	}
}

func TestExpertsInSteps(t *testing.T) {
	const exercise = "SHOAL_TEST_EXERCISE=experts"
	t.Run("two hosts", func(t *testing.T) { runOnHosts(t, []map[int]engine{{0: onGPU, 2: onGPU}, {1: onGPU}}, exercise) })
	t.Run("mixed", func(t *testing.T) {
		runOnHosts(t, []map[int]engine{{0: onHost, 1: onGPU}, {2: onGPU, 3: onHost}}, exercise)
	})
	t.Run("stream waits", func(t *testing.T) {
		t.Setenv("SHOAL_STREAM_WAITS", "1")
		newWorld(t, onGPU, 2).each(t, func(m *member) error { return playManyExperts(m, 4, expertsInSteps) })
	})
}

var smallExperts = shoal.ExpertConfig{Experts: 12, TopK: 4, Hidden: 128, Type: shoal.BFloat16, MaxTokens: 10}

// inEveryForm runs a test on 3 ranks: on the host, in the fused kernels, and in steps on a GPU.
func inEveryForm(t *testing.T, test func(t *testing.T, w *world)) {
	bothEngines(t, func(t *testing.T, e engine) { test(t, newWorld(t, e, 3)) })
	t.Run("steps", func(t *testing.T) {
		t.Setenv("NCCL_P2P_DISABLE", "1")
		test(t, newWorld(t, onGPU, 3))
	})
}

func TestATokenCrossesToARankOnce(t *testing.T) {
	inEveryForm(t, func(t *testing.T, w *world) {
		config := smallExperts
		config.Hidden = 1024
		w.each(t, func(m *member) error {
			experts, err := m.NewExperts(background, config)
			if err != nil {
				return err
			}
			b := drawExpertBatch(1, config, 3, spreadEvenly, 10)
			b.choices = slices.Repeat([][][]int{slices.Repeat([][]int{{4, 7, 5, 6}}, 10)}, 3)
			p, before := newExpertPass(m, experts, b), m.Stats().BytesSent[1]
			if err := p.dispatch(); err != nil || m.Rank() == 1 {
				return err
			}
			if sent := int(m.Stats().BytesSent[1] - before); sent < 10*2048 || sent >= 11*2048 {
				return fmt.Errorf("10 tokens of 2048 bytes took %d bytes", sent)
			}
			return nil
		})
	})
}

// wantBlamed has the ranks make a pass, and checks that all blame rank 1 and none wrote out of bounds.
func wantBlamed(t *testing.T, w *world, config shoal.ExpertConfig, b *expertBatch, kind error, words string, run func(*expertPass) error) {
	w.each(t, func(m *member) error {
		experts, err := m.NewExperts(background, config)
		if err != nil {
			return err
		}
		p := newExpertPass(m, experts, b)
		err = cmp.Or(m.Barrier(background), run(p), p.combine(), p.combine())
		failure, _ := errors.AsType[*shoal.Error](err)
		if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) ||
			!slices.ContainsFunc(failure.Culprits, func(c shoal.Culprit) bool { return c.Rank == 1 }) {
			return fmt.Errorf("got %w, want %w with %q from rank 1", err, kind, words)
		}
		return p.checkGuards()
	})
}

func TestBadRoutingNamesTheRank(t *testing.T) {
	dispatch := func(p *expertPass) error { return p.dispatch() }
	for _, expert := range []int{12, -2, 1<<32 + 1} {
		t.Run(fmt.Sprint("expert ", expert), func(t *testing.T) {
			inEveryForm(t, func(t *testing.T, w *world) {
				b := drawExpertBatch(1, smallExperts, 3, spreadEvenly, 10)
				b.choices[1][7][2], b.wideIDs = expert, expert != -2
				wantBlamed(t, w, smallExperts, b, shoal.ErrInvalid, fmt.Sprint("token 7 names expert ", expert), dispatch)
			})
		})
	}
	t.Run("tokens", func(t *testing.T) {
		inEveryForm(t, func(t *testing.T, w *world) {
			wantBlamed(t, w, smallExperts, drawExpertBatch(1, smallExperts, 3, spreadEvenly, 10, 11, 0), shoal.ErrInvalid, "has 11 tokens", dispatch)
		})
	})
	t.Run("rows", func(t *testing.T) {
		inEveryForm(t, func(t *testing.T, w *world) {
			config := smallExperts
			config.MaxRows = 29
			b := drawExpertBatch(1, config, 3, spreadEvenly, 10)
			b.choices = slices.Repeat([][][]int{slices.Repeat([][]int{{-1, 5, -1, -1}}, 10)}, 3)
			wantBlamed(t, w, config, b, shoal.ErrInvalid, "get 30 rows, but there is room for 29", dispatch)
		})
	})
	t.Run("routing", func(t *testing.T) {
		inEveryForm(t, func(t *testing.T, w *world) {
			b := drawExpertBatch(1, smallExperts, 3, spreadEvenly, 10)
			wantBlamed(t, w, smallExperts, b, shoal.ErrInvalid, "the routing is not one", func(p *expertPass) error {
				err := p.dispatch()
				if p.Rank() == 1 {
					p.load(b)
				}
				return err
			})
		})
	})
}

func TestExpertsThatDifferAreAMismatch(t *testing.T) {
	t.Run("rows", func(t *testing.T) {
		inEveryForm(t, func(t *testing.T, w *world) {
			wantBlamed(t, w, smallExperts, drawExpertBatch(1, smallExperts, 3, spreadEvenly, 10), shoal.ErrMismatch, "f8e4m3", func(p *expertPass) error {
				if rows := p.dispatched.Rows.Len(); p.Rank() == 1 {
					p.dispatched.Rows, p.dispatched.Scales = p.take(rows).As(shoal.Float8E4M3), p.take(rows/32).As(shoal.Float32)
				}
				return p.dispatch()
			})
		})
	})
	bothEngines(t, func(t *testing.T, e engine) {
		newWorld(t, e, 3).each(t, func(m *member) error {
			config := smallExperts
			config.TopK += m.Rank() % 2
			_, err := m.NewExperts(background, config)
			failure, _ := errors.AsType[*shoal.Error](err)
			if !errors.Is(err, shoal.ErrMismatch) || len(failure.Culprits) != 1 || !strings.Contains(failure.Culprits[0].Call, "top 5") {
				return fmt.Errorf("got %w", err)
			}
			return nil
		})
	})
}

func TestADispatchNamesAPeerThatHasGone(t *testing.T) {
	inEveryForm(t, func(t *testing.T, w *world) {
		w.each(t, func(m *member) error {
			experts, err := m.NewExperts(background, smallExperts)
			if err != nil || m.Rank() == 1 {
				return errors.Join(err, m.Close())
			}
			err = newExpertPass(m, experts, drawExpertBatch(1, smallExperts, 3, spreadEvenly, 10)).dispatch()
			if failure, _ := errors.AsType[*shoal.Error](err); failure == nil || len(failure.Culprits) != 1 || failure.Culprits[0].Rank != 1 {
				return fmt.Errorf("got %w", err)
			}
			return nil
		})
	})
}

// dispatchForever has the last rank kill itself between a dispatch and its combine.
var dispatchForever = defineAct("dispatch for ever", func(a *actor, _ cue) error {
	experts, err := a.NewExperts(a.ctx, smallExperts)
	if err != nil {
		return err
	}
	p := newExpertPass(a.member, experts, drawExpertBatch(1, smallExperts, a.Size(), spreadEvenly, 10))
	for err == nil {
		if err = p.dispatch(); a.Rank() == a.Size()-1 {
			return syscall.Kill(os.Getpid(), syscall.SIGKILL)
		}
		err = cmp.Or(err, p.combine())
	}
	return err
})

func TestExpertsNameAPeerThatWasKilled(t *testing.T) {
	c := overBoth.open(t, 3)
	c.start(cue{Act: dispatchForever}, 2)
	c.wantBlame(c.start(cue{Act: dispatchForever}, 0, 1)(), shoal.ErrRankLost, 2)
}

func TestExpertsRefuseBadArguments(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		m := newWorld(t, e, 1).ranks[0]
		refused := func(words string, err error) {
			t.Helper()
			if !errors.Is(err, shoal.ErrInvalid) || !strings.Contains(err.Error(), words) {
				t.Errorf("got %v, want a refusal with %q", err, words)
			}
		}
		for words, spoil := range map[string]func(*shoal.ExpertConfig){
			"4096 experts": func(c *shoal.ExpertConfig) { c.Experts = 4096 }, "has 0 experts": func(c *shoal.ExpertConfig) { c.TopK = 0 },
			"multiple of 8": func(c *shoal.ExpertConfig) { c.Hidden = 12 }, "hold int8": func(c *shoal.ExpertConfig) { c.Type = shoal.Int8 },
			"tokens; state": func(c *shoal.ExpertConfig) { c.MaxTokens = 1 << 62 }, "-1 rows": func(c *shoal.ExpertConfig) { c.MaxRows = -1 },
		} {
			config := smallExperts
			spoil(&config)
			_, err := m.NewExperts(background, config)
			refused(words, err)
		}
		experts, err := m.NewExperts(background, smallExperts)
		must(t, err)
		p := newExpertPass(m, experts, drawExpertBatch(1, smallExperts, 1, spreadEvenly, 10))
		refused("multiples of the stated 128", experts.Dispatch(background, p.dispatched, p.tokens.Sub(0, 5), p.ids))
		refused("expert IDs has 39", experts.Dispatch(background, p.dispatched, p.tokens, p.ids.Sub(0, 39)))
		refused("overlap", experts.Dispatch(background, p.dispatched, p.dispatched.Rows.Sub(0, p.tokens.Len()), p.ids))
		refused("routing has 0", experts.Combine(background, p.combined, p.outputs, p.weights, shoal.Buffer{}))
		refused("only the options", p.dispatch(shoal.WithAlgorithm(shoal.Ring)))
		must(t, cmp.Or(p.dispatch(), p.combine(), p.backward(), p.check()))
		if e == onHost {
			if n := testing.AllocsPerRun(10, func() { _ = cmp.Or(p.dispatch(), p.combine(), p.backward()) }); n > 0 && !raceDetector {
				t.Errorf("a pass allocates %v times", n)
			}
		}
		must(t, experts.Close(background))
		refused("closed", p.dispatch())
	})
}
