package test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

const fusedWithNext = "in a group with the next call"

// playFused runs the scripts as one group, from a graph if asked to, and checks every result.
func playFused(m *member, scripts []*script, replayed bool) error {
	m.used = 0
	var stagings []staging
	var group shoal.Group
	var err error
	for _, s := range scripts {
		st := s.stage(m)
		stagings, err = append(stagings, st), errors.Join(err, s.prepare(m, st)(shoal.InGroup(&group), shoal.OnStream(m.stream)))
	}
	group.Fused = true // which need not come before the calls
	run, after := func() error { return group.Run(background) }, func() error { return nil }
	if replayed {
		graph, captureErr := m.device.Capture(m.stream, run)
		err = errors.Join(err, captureErr)
		run, after = func() error { return m.device.Replay(graph, m.stream) }, func() error { return m.device.DestroyGraph(graph) }
	}
	err = errors.Join(err, m.Barrier(background), run(), m.Wait(background, m.stream), m.Barrier(background), after())
	for i, st := range stagings {
		if wrong := st.verify(m); wrong != nil {
			err = errors.Join(err, fmt.Errorf("call %d, %+v: %w", i, scripts[i].trial, wrong))
		}
	}
	return err
}

// countFused returns how many of rank 0's recent calls shared a launch with the next.
func (w *world) countFused(t *testing.T) int {
	var trace strings.Builder
	must(t, w.ranks[0].WriteTrace(&trace))
	return strings.Count(trace.String(), fusedWithNext)
}

// playFusedGroup draws a group of calls that each have up to so many bytes over all ranks. Half of the groups are replayed.
func (w *world) playFusedGroup(t *testing.T, rng *rand.Rand, calls, budget int) {
	scripts, size := make([]*script, calls), len(w.ranks)
	for i := range scripts {
		tr := trial{Collective: collectives[rng.IntN(len(collectives))], Type: shoal.Type(rng.IntN(int(reduce.NumTypes)))}
		if rng.IntN(2) == 0 {
			tr.Type = shoal.Type(normTypes[rng.IntN(len(normTypes))])
		}
		if tr = complete(rng, tr, size, budget); rng.IntN(4) > 0 { // the others come between the launches
			tr.Varying, tr.PreMultiply = false, false
		}
		scripts[i] = tr.write(size)
	}
	replayed := rng.IntN(2) == 0
	w.each(t, func(m *member) error { return playFused(m, scripts, replayed) })
}

func TestFusedGroupsOfRandomCalls(t *testing.T) {
	rng := rand.New(rand.NewPCG(25, 0))
	t.Setenv("SHOAL_MAX_BLOCKS", "3")
	for _, size := range []int{2, 3, 5, 8} {
		w := newWorld(t, onGPU, size)
		w.playFusedGroup(t, rng, 2, 1<<10)
		w.playFusedGroup(t, rng, 12, size<<18) // which takes two shots and several rounds
		w.playFusedGroup(t, rng, 40, 16<<10)
		if w.countFused(t) == 0 {
			t.Errorf("%d ranks fused no call", size)
		}
		must(t, w.close())
	}
}

func TestFusedGroupsOfEachCollective(t *testing.T) {
	const size, calls = 3, 3
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	for _, count := range []int{37, 30_001} { // one shot, and two
		w := newWorld(t, onGPU, size)
		for _, collective := range collectives {
			var scripts []*script
			for i := range calls {
				tr := trial{Collective: collective, Algorithm: shoal.DDAFlat, Type: shoal.BFloat16, Count: count, Root: i, InPlace: 5 >> i, Seed: uint64(i)}
				scripts = append(scripts, tr.write(size))
			}
			w.each(t, func(m *member) error { return playFused(m, scripts, false) })
		}
		if got, want := w.countFused(t), len(collectives)*(calls-1); got != want {
			t.Errorf("%d calls were fused with the next, want %d", got, want)
		}
		must(t, w.close())
	}
}

func TestThirtyTwoCallsAreOneLaunch(t *testing.T) {
	const size, calls, count = 4, 32, 125
	w := newWorld(t, onGPU, size)
	scripts := slices.Repeat([]*script{trial{Collective: plan.AllReduce, Type: shoal.Float32, Count: count}.write(size)}, calls)
	w.each(t, func(m *member) error {
		err := playFused(m, scripts, false)
		if sent := m.Stats().BytesSent[(m.Rank()+1)%size]; sent != 4*count*calls {
			err = errors.Join(err, fmt.Errorf("%d bytes went to a peer", sent))
		}
		return err
	})
	if got := w.countFused(t); got != calls-1 {
		t.Errorf("%d calls were fused with the next", got)
	}
}

func TestFusedCallWaitsForTheOutputThatItReads(t *testing.T) {
	newWorld(t, onGPU, 2).each(t, func(m *member) error {
		all, group := m.place(shoal.Int64, bytesOf(1, 2)), shoal.Group{Fused: true}
		own := all.Sub(m.Rank(), m.Rank()+1)
		return errors.Join(m.ReduceScatter(background, own, all, shoal.Sum, shoal.InGroup(&group)),
			m.AllGather(background, all, own, shoal.InGroup(&group)), group.Run(background), sameBytes(m.read(all), bytesOf(2, 4)))
	})
}

func TestFusedCallsWithARootKeepTheirOrderOrFail(t *testing.T) {
	const size, root = 3, 1
	run := func(w *world, calls func(m *member, x, y shoal.Buffer, in shoal.Option) error, wantX []byte) []error {
		return w.try(func(m *member) error {
			x, y, group := m.place(shoal.Int64, bytesOf(1, 2)), m.place(shoal.Int64, bytesOf(0, 0)), shoal.Group{Fused: true}
			if err := errors.Join(calls(m, x, y, shoal.InGroup(&group)), group.Run(background)); err != nil {
				return err
			}
			return sameBytes(m.read(x), wantX)
		})
	}
	w := newWorld(t, onGPU, size)
	// Every rank sees that the second call depends on the first.
	must(t, errors.Join(run(w, func(m *member, x, _ shoal.Buffer, in shoal.Option) error {
		return errors.Join(m.Reduce(background, x, x, shoal.Sum, root, in), m.Broadcast(background, x, x, root, in))
	}, bytesOf(3, 6))...))

	// A broadcast in place does not write the root's buffer, so these are independent.
	must(t, errors.Join(run(w, func(m *member, x, y shoal.Buffer, in shoal.Option) error {
		if m.Rank() == root {
			y = x
		}
		return errors.Join(m.Broadcast(background, y, x, root, in), m.AllReduce(background, m.take(16).As(shoal.Int64), x, shoal.Sum, in))
	}, bytesOf(1, 2))...))
	if got := w.countFused(t); got != 1 {
		t.Errorf("%d calls were fused with the next, want only the independent one", got)
	}

	// Only the root sees it.
	errs := run(w, func(m *member, x, y shoal.Buffer, in shoal.Option) error {
		return errors.Join(m.Reduce(background, y, x, shoal.Sum, root, in), m.Broadcast(background, m.take(16).As(shoal.Int64), y, root, in))
	}, bytesOf(1, 2))
	if !errors.Is(errs[0], shoal.ErrMismatch) {
		t.Errorf("got %v", errs[0])
	}
}

// Rank 2 is the odd one out. It makes its calls with these counts, in groups.
func TestFusedGroupNamesTheRankAndTheCall(t *testing.T) {
	for name, c := range map[string]struct {
		odd   [][]int
		kind  error
		words []string
	}{
		"count":   {[][]int{{8, 8, 9, 8}}, shoal.ErrMismatch, []string{"GPU collective 3", "(8 x int32", "(9 x int32"}},
		"apart":   {[][]int{{8}, {8}, {8}, {8}}, shoal.ErrMismatch, []string{"GPU collective 1", fusedWithNext}},
		"halves":  {[][]int{{8, 8}, {8, 8}}, shoal.ErrMismatch, []string{"GPU collective 2", fusedWithNext}},
		"missing": {nil, shoal.ErrTimeout, []string{"GPU collective 1", "(8 x int32"}},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, onGPU, 3)
			errs := w.try(func(m *member) (err error) {
				groups, limit := [][]int{{8, 8, 8, 8}}, time.Minute
				if m.Rank() == oddRank {
					groups = c.odd
				} else if c.odd == nil {
					limit = time.Second
				}
				ctx, cancel := context.WithTimeout(background, limit)
				defer cancel()
				for _, counts := range groups {
					group := shoal.Group{Fused: true}
					for _, count := range counts {
						b := m.take(4 * count).As(shoal.Int32)
						err = errors.Join(err, m.AllReduce(ctx, b, b, shoal.Sum, shoal.InGroup(&group)))
					}
					err = errors.Join(err, group.Run(ctx))
				}
				return err
			})
			var failure *shoal.Error
			if !errors.Is(errs[0], c.kind) || !errors.As(errs[0], &failure) ||
				!slices.ContainsFunc(failure.Culprits, func(c shoal.Culprit) bool { return c.Rank == oddRank }) {
				t.Fatalf("got %v", errs[0])
			}
			for _, word := range c.words {
				wantText(t, errs[0], word)
			}
		})
	}
}
