package reduce_test

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/reduce"
)

func start(b []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(b)) }

func TestNormMatchesTheOracle(t *testing.T) {
	reduce.ForEachSet(t, func(t *testing.T, set reduce.InstructionSet) {
		rng, w := rand.New(rand.NewPCG(1, 2)), new(reduce.Normaliser)
		for _, hidden := range []int{1, 7, 64, 200, 384, 4096, 20001} {
			for _, typ := range []reduce.Type{reduce.Float32, reduce.Float16, reduce.BFloat16} {
				for scaling := range reduce.GroupScale + 1 {
					n := reduce.Norm{Type: typ, Out: typ, Hidden: hidden, Epsilon: 1e-6, OffsetWeight: rng.IntN(2) == 0, Scaling: scaling}
					if n.Group = min(hidden&-hidden, 128); scaling != reduce.NoScale {
						n.Out = []reduce.Type{reduce.Float8E4M3, reduce.Float8E4M3FNUZ}[rng.IntN(2)]
					}
					rows := 1 + 8192/max(hidden, 256)
					sums, weights := oracle.Activations(rng, typ, rows, hidden), oracle.Activations(rng, typ, 1, hidden)
					const given = 0.013
					want, wantScales := oracle.Normalise(n, sums, weights, given)
					out, scales := make([]byte, len(want)), make([]byte, len(wantScales))
					if scaling == reduce.GivenScale {
						scales, wantScales = memory.Bytes([]float32{given}), memory.Bytes([]float32{given})
					}
					for row := range rows {
						set.NormaliseRow(w, &n, start(out), start(scales), start(sums), start(weights), row)
					}
					if !bytes.Equal(out, want) || !bytes.Equal(scales, wantScales) {
						t.Errorf("%+v differs from the oracle", n)
					}
				}
			}
		}
	})
}

// The oracle follows the same steps, so this holds them to the textbook's formula.
func TestNormIsCloseToExact(t *testing.T) {
	const hidden, epsilon = 8192, 1e-5
	rng, x, weights, out := rand.New(rand.NewPCG(3, 4)), make([]float32, hidden), make([]float32, hidden), make([]float32, hidden)
	squares := 0.0
	for i := range x {
		x[i], weights[i] = float32(rng.NormFloat64()), rng.Float32()
		squares += float64(x[i]) * float64(x[i])
	}
	n := reduce.Norm{Type: reduce.Float32, Out: reduce.Float32, Hidden: hidden, Epsilon: epsilon, OffsetWeight: true}
	new(reduce.Normaliser).Row(&n, unsafe.Pointer(&out[0]), nil, unsafe.Pointer(&x[0]), unsafe.Pointer(&weights[0]), 0)
	for i, got := range out {
		if want := float64(x[i]) / math.Sqrt(squares/hidden+epsilon) * (1 + float64(weights[i])); math.Abs(float64(got)/want-1) > 4e-7 {
			t.Fatalf("element %d is %v, want %v", i, got, want)
		}
	}
}

func BenchmarkNorm(b *testing.B) {
	const hidden = 8192
	rng := rand.New(rand.NewPCG(0, 1))
	sums, weights, out := oracle.Activations(rng, reduce.BFloat16, 1, hidden), oracle.Activations(rng, reduce.BFloat16, 1, hidden), make([]byte, 2*hidden)
	for _, set := range reduce.OfferedSets() {
		b.Run(set.String(), func(b *testing.B) {
			n, w := reduce.Norm{Type: reduce.BFloat16, Out: reduce.BFloat16, Hidden: hidden, Epsilon: 1e-6}, new(reduce.Normaliser)
			b.SetBytes(2 * hidden)
			for b.Loop() {
				set.NormaliseRow(w, &n, start(out), nil, start(sums), start(weights), 0)
			}
		})
	}
}
