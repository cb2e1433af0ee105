package oracle

import (
	"math"

	"github.com/shoal/shoal/internal/reduce"
)

// Entry is one choice of expert, by a token of a rank.
type Entry struct{ Rank, Token, Choice int }

// Route takes the expert of each choice of each rank's tokens, and returns each expert's entries in the order of its rows.
func Route(experts int, choices [][][]int) [][]Entry {
	entries := make([][]Entry, experts)
	for rank, tokens := range choices {
		for token, chosen := range tokens {
			for choice, expert := range chosen {
				if expert >= 0 {
					entries[expert] = append(entries[expert], Entry{rank, token, choice})
				}
			}
		}
	}
	return entries
}

// Values decodes floats.
func Values(t reduce.Type, elements []byte) []float64 {
	values := make([]float64, len(elements)/t.Size())
	for i := range values {
		values[i] = formats[t].decode(load(elements, t.Size(), i))
	}
	return values
}

// Rounded encodes floats.
func Rounded(t reduce.Type, values ...float64) []byte {
	elements := make([]byte, len(values)*t.Size())
	for i, value := range values {
		store(elements, t.Size(), i, formats[t].encode(value))
	}
	return elements
}

func single(value float64) float64 { return float64(float32(value)) }

// WeightedSum adds rows of the given length times their weights, in order and in float32.
func WeightedSum(t reduce.Type, length int, rows [][]byte, weights []float64) []byte {
	sums := make([]float64, length)
	for i, row := range rows {
		for j, value := range Values(t, row) {
			sums[j] = single(sums[j] + single(value*weights[i]))
		}
	}
	return Rounded(t, sums...)
}

// Weighted multiplies a row by a weight, in float32.
func Weighted(t reduce.Type, row []byte, weight float64) []byte {
	values := Values(t, row)
	for i := range values {
		values[i] = single(values[i] * weight)
	}
	return Rounded(t, values...)
}

// Dot returns a float32. The products of each 16 bytes go to one of 32 sums in turn, and those are folded in halves.
func Dot(t reduce.Type, a, b []byte) []byte {
	sums, others := make([]float64, 32), Values(t, b)
	for i, value := range Values(t, a) {
		sum := &sums[i*t.Size()/16%32]
		*sum = single(*sum + single(value*others[i]))
	}
	for len(sums) > 1 {
		upper := sums[len(sums)/2:]
		sums = sums[:len(upper)]
		for i := range sums {
			sums[i] = single(sums[i] + upper[i])
		}
	}
	return Rounded(reduce.Float32, sums[0])
}

// BlockScaled returns a row as 8-bit floats, and a float32 scale for every 128 that gives the largest its type's largest value.
func BlockScaled(t, to reduce.Type, row []byte) (codes, scales []byte) {
	for values := Values(t, row); len(values) > 0; values = values[128:] {
		largest := 0.0
		for _, value := range values[:128] {
			largest = max(largest, math.Abs(value))
		}
		scale := max(single(largest/formats[to].decode(formats[to].largestCode)), 0x1p-126)
		for _, value := range values[:128] {
			codes = append(codes, Rounded(to, single(value*single(1/scale)))...)
		}
		scales = append(scales, Rounded(reduce.Float32, scale)...)
	}
	return codes, scales
}
