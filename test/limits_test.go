package test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

func TestSteadyStateAllocatesNothing(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		if e == onGPU && !realGPU() {
			t.Skip("the emulator allocates for each launch")
		}
		if raceDetector {
			t.Skip("the race detector makes pools forget")
		}
		const runs = 200
		w := newWorld(t, e, 2)
		counts := []int{100, 156}
		steps := make([]func(), 2)
		for rank, m := range w.ranks {
			small, large, gathered := m.take(8).As(shoal.Float32), m.take(1<<18).As(shoal.Float32), m.take(256)
			part, inbox := m.take(counts[rank]), m.take(8).As(shoal.Float32)
			var group shoal.Group
			var handle shoal.Handle
			steps[rank] = func() {
				must(t, m.AllReduce(background, small, small, shoal.Sum))
				must(t, m.AllReduce(background, large, large, shoal.Max))
				must(t, m.AllReduce(background, large, large, shoal.Sum, shoal.WithAlgorithm(shoal.Ring), shoal.Async(&handle)))
				must(t, handle.Wait(background))
				must(t, m.AllGatherV(background, gathered, part, counts))
				must(t, m.Send(background, small, 1-rank, shoal.InGroup(&group)))
				must(t, m.Recv(background, inbox, 1-rank, shoal.InGroup(&group)))
				must(t, group.Run(background))
				must(t, m.Barrier(background))
			}
		}
		w.each(t, func(m *member) error {
			if m.Rank() == 1 {
				for range runs + 1 { // AllocsPerRun warms up once, and counts both ranks
					steps[1]()
				}
			} else if allocations := testing.AllocsPerRun(runs, steps[0]); allocations > 0 {
				return fmt.Errorf("%v allocations a step", allocations)
			}
			return nil
		})
	})
}

func TestGPUScratchIsBounded(t *testing.T) {
	for size := 1; size <= 8; size++ {
		w := newWorldWith(t, onGPU, size, 256)
		if scratch := w.ranks[0].Stats().ScratchBytes; scratch <= 0 || scratch > 160<<20 {
			t.Errorf("%d ranks hold %d bytes of scratch each", size, scratch)
		}
		must(t, w.close())
	}
}

// Each rank's 2^31 + 77 bytes repeat with a prime period, so an offset that wraps shows.
func TestCountAbove2To31(t *testing.T) {
	if os.Getenv("SHOAL_TEST_HUGE") == "" {
		t.Skip("set SHOAL_TEST_HUGE=1: it takes 10 GiB of memory")
	}
	const count, period = 1<<31 + 77, 1_000_003 * 16
	bothEngines(t, func(t *testing.T, e engine) {
		if e == onGPU && !realGPU() {
			t.Skip("the emulator would take hours")
		}
		w := newWorldWith(t, e, 2, 2*count+256)
		patterns := [][]byte{letter(0, 0, 0, period), letter(1, 0, 0, period)}
		sums := bytes.Clone(patterns[0])
		for i := range sums {
			sums[i] += patterns[1][i]
		}
		w.each(t, func(m *member) error {
			whole := m.take(2 * count)
			b := whole.Sub(m.Rank()*count, (m.Rank()+1)*count)
			check := func(name string, want []byte, call func() error) (err error) {
				for at := 0; at < count; at += period {
					m.write(b.Sub(at, min(at+period, count)), patterns[m.Rank()][:min(period, count-at)])
				}
				err = call()
				for at := 0; at < count && err == nil; at += period {
					err = sameBytes(m.read(b.Sub(at, min(at+period, count))), want[:min(period, count-at)])
				}
				if err != nil {
					return fmt.Errorf("%s: %w", name, err)
				}
				return nil
			}
			allReduce := func(a shoal.Algorithm) func() error {
				return func() error { return m.AllReduce(background, b, b, shoal.Sum, shoal.WithAlgorithm(a)) }
			}
			transfer := func() error {
				if m.Rank() == 0 {
					return m.Send(background, b, 1)
				}
				return m.Recv(background, b, 0)
			}
			err := errors.Join(check("dda-tree", sums, allReduce(shoal.DDATree)), check("dda-flat", sums, allReduce(shoal.DDAFlat)),
				check("ring", sums, allReduce(shoal.Ring)), check(plan.Send.String(), patterns[0], transfer))
			// The peer's part, which on rank 0 ends beyond 2^32 bytes, is moved to where check looks.
			gather := func() error {
				theirs := whole.Sub((1-m.Rank())*count, (2-m.Rank())*count)
				err := m.AllGather(background, whole, b)
				for at := 0; at < count; at += period {
					m.write(b.Sub(at, min(at+period, count)), m.read(theirs.Sub(at, min(at+period, count))))
				}
				return err
			}
			err = errors.Join(err, check("allgather", patterns[1-m.Rank()], gather))
			if e == onGPU {
				err = errors.Join(err, m.Register(background, b), check("registered", sums, allReduce(shoal.DDATree)), m.Free(background, b))
			}
			return err
		})
	})
}
