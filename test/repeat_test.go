package test

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// A host call without options may skip the checks that it passed before. Here more kinds of call than the engine
// remembers come back with other data, in place or not.
func TestRepeatedCalls(t *testing.T) {
	for _, size := range []int{2, 3} {
		w, rng := newWorld(t, onHost, size), rand.New(rand.NewPCG(scheduleSeed, uint64(size)))
		var kinds []trial
		for i := range 64 {
			tr := trial{Collective: collectives[i%len(collectives)], Type: shoal.Type(rng.IntN(int(reduce.NumTypes)))}
			tr = complete(rng, tr, size, 16<<10)
			tr.Varying, tr.PreMultiply, tr.Count = false, false, []int{0, 1, 5, 100, 1000}[rng.IntN(5)]
			kinds = append(kinds, tr)
		}
		for range 300 {
			tr := kinds[rng.IntN(len(kinds))]
			for range 3 {
				tr.Seed, tr.InPlace, tr.Misaligned = rng.Uint64(), rng.Uint64(), rng.Uint64()
				s := tr.write(size)
				w.each(t, func(m *member) error {
					m.used = 0
					st := s.stage(m)
					return errors.Join(s.prepare(m, st)(), st.verify(m))
				})
			}
		}
	}
}

func TestARepeatedCallIsStillRefused(t *testing.T) {
	w := newWorld(t, onHost, 2)
	ended, cancel := context.WithCancel(background)
	cancel()
	w.each(t, func(m *member) error {
		all := m.take(256).As(shoal.Float32)
		sum := func(ctx context.Context, dst, src int) error {
			return m.AllReduce(ctx, all.Sub(dst, dst+8), all.Sub(src, src+8), shoal.Sum)
		}
		gather := func(src int) error { return m.AllGather(background, all.Sub(16, 32), all.Sub(src, src+8)) }
		if err := errors.Join(sum(background, 0, 8), sum(background, 8, 0), gather(8), gather(32), gather(16+8*m.Rank())); err != nil {
			return err
		}
		for i, err := range []error{sum(background, 0, 7), sum(background, 7, 0), gather(9), gather(31), gather(24 - 8*m.Rank())} {
			if !errors.Is(err, shoal.ErrInvalid) {
				t.Errorf("overlap %d on rank %d gave %v", i, m.Rank(), err)
			}
		}
		if err := sum(ended, 0, 8); !errors.Is(err, context.Canceled) {
			t.Errorf("an ended context gave %v", err)
		}
		if err := errors.Join(sum(background, 0, 8), m.Close()); err != nil {
			return err
		}
		if err := sum(background, 0, 8); !errors.Is(err, shoal.ErrClosed) {
			t.Errorf("a closed communicator gave %v", err)
		}
		return nil
	})
}

// The last offers and answers of a long call may be short, tiny or empty, each in its own place in the queue.
func TestEveryEndingOfALongExchange(t *testing.T) {
	const piece = 32 << 10
	for _, size := range []int{2, 3} {
		w := newWorld(t, onHost, size)
		for _, c := range []plan.Collective{plan.AllReduce, plan.AllGather, plan.AllToAll} {
			slices := 2
			if c == plan.AllReduce {
				slices = size
			}
			for i, bytes := range []int{piece + 1, slices * piece, slices*piece + 1, slices*4*piece + 1, slices*5*piece - 70, slices * (5*piece + 30)} {
				w.run(t, trial{Collective: c, Type: shoal.Uint8, Count: bytes, InPlace: uint64(i), Misaligned: uint64(i / 2), Seed: uint64(i)}).checkTraffic(t)
			}
		}
	}
}
