package test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"unsafe"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/reduce"
)

// sumRowInBatches wants the sum of a row to be the same in every place of batches of several sizes. The figure is
// the algorithm of the last batch.
var sumRowInBatches = defineAct("sum a row in batches", func(a *actor, c cue) error {
	const hidden = 1000
	row, rng := make([]byte, 2*hidden), rand.New(rand.NewPCG(1, uint64(a.Rank())))
	for i := range hidden {
		reduce.Encode(reduce.BFloat16, unsafe.Pointer(&row[2*i]), rng.NormFloat64())
	}
	var alone []byte
	for _, rows := range []int{1, 2, 7, c.Count} {
		a.used = 0
		var choice shoal.Choice
		batch := a.place(shoal.BFloat16, bytes.Repeat(row, rows))
		if err := a.AllReduce(a.ctx, batch, batch, shoal.Sum, shoal.Explain(&choice)); err != nil {
			return err
		}
		got := a.read(batch)
		if a.figure = float64(choice.Algorithm); rows == 1 {
			alone = got
		}
		if err := sameBytes(got, bytes.Repeat(alone, rows)); err != nil {
			return fmt.Errorf("%d rows by %+v: %w", rows, choice, err)
		}
	}
	return nil
})

func TestAPinToTheTreeMakesSumsIndependentOfTheBatch(t *testing.T) {
	vLLM := []string{"NCCL_ALGO=ring,tree;allreduce:tree", "NCCL_PROTO=Simple", "NCCL_MIN_NCHANNELS=1", "NCCL_MAX_NCHANNELS=1"}
	sglang := []string{"NCCL_ALGO=allreduce:tree", "RCCL_LOW_PRECISION_ENABLE=1", "SHOAL_LOW_PRECISION_MIN_BYTES=8K"}
	overThreeHosts := venue{name: "three hosts", engine: onHost, processes: true, hosts: 3}
	for _, c := range []struct {
		venue
		ranks int
		env   []string
		want  shoal.Algorithm
	}{
		{inOneProcess, 4, vLLM, shoal.DDATree},
		{inOneProcess, 5, sglang, shoal.DDATree},
		{inOneGPUContext, 4, vLLM, shoal.DDATree},
		{overTCP, 3, vLLM, shoal.DDATree},
		{overThreeHosts, 7, vLLM, shoal.Tree},
		{overBoth, 4, sglang, shoal.Tree},
		{overBoth, 4, append(vLLM, "SHOAL_DETERMINISTIC=1"), shoal.DDATree},
	} {
		t.Run(fmt.Sprint(c.name, "/", c.ranks), func(t *testing.T) {
			for rank, e := range c.open(t, c.ranks, c.env...).succeed(cue{Act: sumRowInBatches, Count: 600}) {
				if got := shoal.Algorithm(e.Figure); got != c.want {
					t.Errorf("rank %d ran %v, want %v", rank, got, c.want)
				}
			}
		})
	}
}

func init() { exercises["pinned"] = sumOneTermEverywhere }

// sumOneTermEverywhere gives each rank one term, in every place of calls of two sizes. The terms' sum depends on their
// order, so each result must be one value throughout.
func sumOneTermEverywhere(m *member) error {
	const row = 8
	terms, rng := make([]byte, 2*row), rand.New(rand.NewPCG(2, uint64(m.Rank())))
	for i := range row {
		reduce.Encode(reduce.BFloat16, unsafe.Pointer(&terms[2*i]), rng.NormFloat64())
	}
	const root = 11
	sums := []struct {
		parts int
		want  shoal.Algorithm
		run   func(dst, src shoal.Buffer, explain shoal.Option) error
	}{
		{1, shoal.Tree, func(dst, src shoal.Buffer, o shoal.Option) error {
			return m.AllReduce(background, dst, src, shoal.Sum, o)
		}},
		{1, shoal.Tree, func(dst, src shoal.Buffer, o shoal.Option) error {
			return m.Reduce(background, dst, src, shoal.Sum, root, o)
		}},
		{m.Size(), shoal.Ring, func(dst, src shoal.Buffer, o shoal.Option) error {
			return m.ReduceScatter(background, dst, src, shoal.Sum, o)
		}},
	}
	if os.Getenv("SHOAL_DETERMINISTIC") == "" {
		sums = sums[:1]
	}
	for i, sum := range sums {
		var alone []byte
		for _, rows := range []int{1, 32} {
			m.used = 0
			var choice shoal.Choice
			src, dst := m.place(shoal.BFloat16, bytes.Repeat(terms, rows*sum.parts)), m.place(shoal.BFloat16, make([]byte, rows*len(terms)))
			err := sum.run(dst, src, shoal.Explain(&choice))
			got := m.read(dst)
			if rows == 1 {
				alone = got
			}
			if err := errors.Join(err, sameBytes(got, bytes.Repeat(alone, rows))); err != nil || choice.Algorithm != sum.want {
				return fmt.Errorf("sum %d of %d rows ran as %+v: %w", i, rows, choice, err)
			}
		}
	}
	return m.Barrier(background)
}

func TestPinsHoldOnManyHostsOfGPUs(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	t.Setenv("GOMAXPROCS", "1")
	t.Setenv("SHOAL_TIMEOUT", hostsPatience.String())
	t.Run("tree on 3 of 8", func(t *testing.T) {
		t.Setenv("NCCL_ALGO", "allreduce:tree")
		exerciseCluster(t, "pinned", 3, 8)
	})
	t.Run("deterministic on 9 of 8", func(t *testing.T) {
		t.Setenv("SHOAL_DETERMINISTIC", "1")
		exerciseCluster(t, "pinned", 9, 8)
	})
}
