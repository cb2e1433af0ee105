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
)

func (w *world) squeeze(t failer, s squeeze) (relativeError float64) {
	t.Helper()
	errs := make([]float64, len(w.ranks))
	w.each(t, func(m *member) (err error) {
		errs[m.Rank()], err = s.play(m)
		return err
	})
	for _, e := range errs {
		relativeError = max(relativeError, e)
	}
	return relativeError
}

func TestCompressedCallsKeepTheirBoundAndBits(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		rng, ws := rand.New(rand.NewPCG(scheduleSeed, 1)), worlds{t: t, engine: e}
		t.Logf("SHOAL_TEST_SEED=%d", scheduleSeed)
		for _, ranks := range []int{2, 3, 8} {
			for _, collective := range compressibleCollectives {
				for _, most := range []int{0, 70, 2000, 60_000 / ranks / ranks, 60_000 / ranks / ranks} {
					ws.get(ranks).squeeze(t, drawSqueeze(rng, collective, most))
				}
			}
		}
	})
}

// More messages than a link holds.
func TestCompressedCallsPipeline(t *testing.T) {
	if testing.Short() {
		t.Skip("takes seconds")
	}
	bothEngines(t, func(t *testing.T, e engine) {
		t.Setenv("SHOAL_MAX_BLOCKS", "2")
		rng, w := rand.New(rand.NewPCG(scheduleSeed, 2)), newWorld(t, e, 2)
		for _, collective := range compressibleCollectives {
			s := drawSqueeze(rng, collective, 0)
			s.Count = 270_001
			if s.Collective == plan.AllReduce {
				s.Count *= 2
			}
			w.squeeze(t, s)
		}
	})
}

func TestCompressedGaussiansAtEveryScale(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		w, step := newWorld(t, e, 8), 1
		if e == onGPU { // its bits are the host's
			step = 8
		}
		for compression, limit := range map[shoal.Compression]float64{
			shoal.CompressFP8: 0.04, shoal.CompressInt8: 0.01, shoal.CompressInt6: 0.04, shoal.CompressInt4: 0.15,
		} {
			for _, typ := range []shoal.Type{shoal.Float32, shoal.BFloat16} {
				worst := 0.0
				for exponent := -8; exponent <= 8; exponent += step {
					s := squeeze{Collective: plan.AllReduce, Compression: compression, Type: typ, Count: 2048, Sigma: math.Pow10(exponent)}
					s.Seed = uint64(exponent + 8)
					worst = max(worst, w.squeeze(t, s))
				}
				if t.Logf("%v as %v: relative L2 error at most %.2f%%", typ, compression, 100*worst); !(worst <= limit) {
					t.Fail()
				}
			}
		}
	})
}

func TestCompressionSendsItsFormatsBytes(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		const ranks, count = 4, 1 << 14
		const blocksToAPeer = 2 * count / ranks / 32
		w := newWorld(t, e, ranks)
		for i, blockBytes := range []int{34, 34, 26, 18} {
			w.each(t, func(m *member) error {
				peer := (m.Rank() + 1) % ranks
				before := m.Stats().BytesSent[peer]
				_, err := squeeze{Collective: plan.AllReduce, Compression: compressions[i], Type: shoal.Float32, Count: count}.play(m)
				if sent := int(m.Stats().BytesSent[peer] - before); sent != blocksToAPeer*blockBytes {
					err = errors.Join(err, fmt.Errorf("as %v a peer got %d bytes, want %d", compressions[i], sent, blocksToAPeer*blockBytes))
				}
				return err
			})
		}
	})
}

func TestRanksThatDifferInCompressionAreTold(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		for odd, word := range map[shoal.Compression]string{
			shoal.CompressOff: "sum, dda-", shoal.CompressInt8: "sum, compressed as int8)",
			shoal.CompressInt6: "sum, compressed as int6)", shoal.CompressInt4: "sum, compressed as int4)",
		} {
			w := newWorld(t, e, 3)
			errs := w.try(func(m *member) error {
				call, _ := squeeze{Collective: plan.AllReduce, Type: shoal.Float32, Count: 5000}.stage(m)
				return call(shoal.WithCompression([]shoal.Compression{shoal.CompressFP8, shoal.CompressFP8, odd}[m.Rank()]))
			})
			for rank, err := range errs {
				if !errors.Is(err, shoal.ErrMismatch) || !strings.Contains(err.Error(), word) ||
					!strings.Contains(err.Error(), "allreduce(5000 x float32, sum, compressed as fp8)") {
					t.Errorf("against %v, rank %d got %v", odd, rank, err)
				}
			}
			must(t, w.close())
		}
	})
}

func TestCompressedCallsReplayInAGraph(t *testing.T) {
	s := squeeze{Collective: plan.AllReduce, Compression: shoal.CompressFP8, Type: shoal.BFloat16, Count: 20_001}
	newWorld(t, onGPU, 2).each(t, func(m *member) error {
		call, dst := s.stage(m)
		graph, err := m.device.Capture(m.stream, func() error { return call(shoal.OnStream(m.stream), shoal.WithCompression(s.Compression)) })
		if err := errors.Join(err, m.Barrier(background)); err != nil {
			return err
		}
		for replay := s; replay.Seed < 3 && err == nil; replay.Seed++ {
			m.used = 0
			replay.stage(m)
			if err = errors.Join(m.device.Replay(graph, m.stream), m.Wait(background, m.stream)); err == nil {
				_, err = replay.check(m.read(dst), m.Rank(), m.Size())
			}
		}
		return errors.Join(err, m.Barrier(background), m.device.DestroyGraph(graph))
	})
}

func TestCompressedCallsAllocateNothing(t *testing.T) {
	w := newWorld(t, onHost, 2)
	var group shoal.Group
	buffers := []shoal.Buffer{shoal.Slice(make([]float32, 1001)), shoal.Slice(make([]float32, 1001))}
	allocations := testing.AllocsPerRun(50, func() {
		for rank, b := range buffers {
			must(t, w.ranks[rank].AllReduce(background, b, b, shoal.Avg, shoal.InGroup(&group), shoal.WithCompression(shoal.CompressFP8)))
		}
		must(t, group.Run(background))
	})
	if allocations > 0 && !raceDetector {
		t.Errorf("a call allocates %v times", allocations)
	}
}
