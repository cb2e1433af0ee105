package oracle

import (
	"math"
	"math/rand/v2"

	"github.com/shoal/shoal/internal/reduce"
)

// Normalise applies RMSNorm to rows of sums. It returns the scales that it works out, and takes the one that is given.
func Normalise(n reduce.Norm, sums, weights []byte, given float32) (out, scales []byte) {
	f, size := formats[n.Type], n.Type.Size()
	out = make([]byte, len(sums)/size*n.Out.Size())
	group := n.Hidden
	if n.Scaling == reduce.GroupScale {
		group = n.Group
	}
	for first := 0; first < len(sums)/size; first += n.Hidden {
		row := make([]float64, n.Hidden)
		for i := range row {
			row[i] = f.decode(load(sums, size, first+i))
		}
		normaliseRow(n, row, weights)
		for start := 0; start < n.Hidden; start += group {
			reciprocal := 1.0
			if n.Scaling == reduce.GivenScale {
				reciprocal = single(1 / float64(given))
			} else if n.Scaling != reduce.NoScale {
				scale := scaleOf(formats[n.Out], row[start:start+group])
				scales, reciprocal = append(scales, 0, 0, 0, 0), single(1/scale)
				store(scales, 4, len(scales)/4-1, formats[reduce.Float32].encode(scale))
			}
			for i := start; i < start+group; i++ {
				store(out, n.Out.Size(), first+i, formats[n.Out].encode(single(row[i]*reciprocal)))
			}
		}
	}
	return out, scales
}

func normaliseRow(n reduce.Norm, row []float64, weights []byte) {
	f, size := formats[n.Type], n.Type.Size()
	squares, run := 0.0, reduce.RunBytes/size
	for start := 0; start < len(row); start += run {
		squares = single(squares + sumOfSquares(row[start:], run))
	}
	factor := single(1 / single(math.Sqrt(single(single(squares/float64(n.Hidden))+float64(n.Epsilon)))))
	for i, x := range row {
		weight := f.decode(load(weights, size, i))
		if n.OffsetWeight {
			weight = single(weight + 1)
		}
		row[i] = f.decode(f.encode(single(single(x*weight) * factor)))
	}
}

// sumOfSquares halves the first so many values, a power of two, again and again. Missing ones are zero.
func sumOfSquares(values []float64, count int) float64 {
	switch half := count / 2; {
	case len(values) == 0:
		return 0
	case count == 1:
		return single(values[0] * values[0])
	default:
		return single(sumOfSquares(values, half) + sumOfSquares(values[min(half, len(values)):], half))
	}
}

func scaleOf(out *format, values []float64) float64 {
	peak := 0.0
	for _, v := range values {
		peak = max(peak, math.Abs(v))
	}
	return max(single(peak/out.ladder[out.largestCode]), 0x1p-126)
}

// Activations returns rows of ordinary values. One row in eight is Wild, and one in eight is all zeros or all tiny.
func Activations(rng *rand.Rand, t reduce.Type, rows, hidden int) (buffer []byte) {
	f := formats[t]
	for range rows {
		row, kind := make([]byte, hidden*t.Size()), rng.IntN(16)
		for i := range hidden {
			store(row, t.Size(), i, f.encode(rng.NormFloat64()*[...]float64{0, 1e-22, 1}[min(kind, 2)]))
		}
		if kind >= 14 {
			row = Wild(rng, t, hidden)
		}
		buffer = append(buffer, row...)
	}
	return buffer
}
