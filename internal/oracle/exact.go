package oracle

import (
	"math"
	"math/rand/v2"

	"github.com/shoal/shoal/internal/reduce"
)

// Exact returns one input of count finite elements for each rank. Their reduction has the same bits in any
// order and grouping, even if every step rounds to t, so Reduce also predicts rings and trees. An average
// must still divide once, at the end.
func Exact(rng *rand.Rand, t reduce.Type, op reduce.Op, ranks, count int) [][]byte {
	inputs := make([][]byte, ranks)
	for rank := range inputs {
		inputs[rank] = make([]byte, count*t.Size())
	}
	column := make([]uint64, ranks)
	for i := range count {
		switch {
		case !t.IsFloat():
			tellingIntegers(rng, op, column)
		case op == reduce.Sum || op == reduce.Avg:
			exactTerms(rng, formats[t], column)
		case op == reduce.Prod:
			exactFactors(rng, formats[t], column)
		default:
			for rank := range column {
				column[rank] = ordinaryFloat(rng, formats[t])
			}
		}
		// The generators spend their budgets from the front; every rank should get its turn there.
		rng.Shuffle(ranks, func(a, b int) { column[a], column[b] = column[b], column[a] })
		for rank, code := range column {
			store(inputs[rank], t.Size(), i, code)
		}
	}
	return inputs
}

// tellingIntegers needs no care for order. It only keeps results from collapsing to all zeros or all ones,
// which would hide a missing rank.
func tellingIntegers(rng *rand.Rand, op reduce.Op, column []uint64) {
	for rank := range column {
		code := rng.Uint64()
		switch op {
		case reduce.Prod:
			code |= 1
		case reduce.And, reduce.Or:
			for share := 1; share < len(column); share *= 2 {
				code &= rng.Uint64()
			}
			if op == reduce.And {
				code = ^code
			}
		default:
		}
		column[rank] = code
	}
}

// exactTerms draws multiples of one power of two. The positive ones add up to at most 2^precision units,
// and so do the negative ones, so the sum of any subset is representable.
func exactTerms(rng *rand.Rand, f *format, column []uint64) {
	precision := f.mantissaBits + 1
	unit := math.Ldexp(1, between(rng, -4, 3)-precision)
	budgets := [2]int{1 << precision, 1 << precision}
	largest := max(2, 2<<precision/len(column))
	for rank := range column {
		side := rng.IntN(2)
		units := min(between(rng, 1, largest), budgets[side])
		budgets[side] -= units
		column[rank] = f.encode(float64(units*(1-2*side)) * unit)
	}
}

// exactFactors draws signed powers of two, and one factor with a full significand. The exponents of each
// sign have a budget, so the product of any subset is a normal number.
func exactFactors(rng *rand.Rand, f *format, column []uint64) {
	budgets := [2]int{f.bias() - 2, f.bias() - 2}
	for rank := range column {
		side := rng.IntN(2)
		shift := min(rng.IntN(4), budgets[side])
		budgets[side] -= shift
		column[rank] = randomSign(rng, f) | uint64(f.bias()+shift*(1-2*side))<<f.mantissaBits
	}
	column[0] |= rng.Uint64N(1 << f.mantissaBits)
}
