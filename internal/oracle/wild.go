package oracle

import (
	"math/rand/v2"

	"github.com/shoal/shoal/internal/reduce"
)

// Wild returns count elements that mix ordinary values of varied magnitude with the awkward ones: NaNs with
// payloads, infinities, denormals, signed zeros and the extremes of the type. The share of awkward values
// differs from call to call, and is mostly low, so that a reduction over many ranks is not all NaN.
func Wild(rng *rand.Rand, t reduce.Type, count int) []byte {
	buffer := make([]byte, count*t.Size())
	awkwardOneIn := [...]int{3, 16, 16, 64, 64, 64, 256, 256}[rng.IntN(8)]
	for i := range count {
		var code uint64
		switch awkward := rng.IntN(awkwardOneIn) == 0; {
		case t.IsFloat() && awkward:
			code = awkwardFloat(rng, formats[t])
		case t.IsFloat():
			code = ordinaryFloat(rng, formats[t])
		case awkward:
			signBit := uint64(1) << (8*t.Size() - 1)
			code = pick(rng, 0, 1, ^uint64(0), signBit, signBit-1, signBit+1)
		default:
			code = uint64(int64(rng.Uint64()) >> (64 - between(rng, 1, 8*t.Size())))
		}
		store(buffer, t.Size(), i, code)
	}
	return buffer
}

// ordinaryFloat stays within a few binades of 1, where sums round, cancel and depend on their order.
func ordinaryFloat(rng *rand.Rand, f *format) uint64 {
	spread := pick(rng, 1, 3, min(12, f.bias()-1))
	exponent := uint64(f.bias() + between(rng, -spread, spread))
	return randomSign(rng, f) | exponent<<f.mantissaBits | rng.Uint64N(1<<f.mantissaBits)
}

func awkwardFloat(rng *rand.Rand, f *format) uint64 {
	smallestNormal := uint64(1) << f.mantissaBits
	firstNotFinite := f.largestCode + 1
	return randomSign(rng, f) | pick(rng,
		0, 0, 1, rng.Uint64N(smallestNormal), smallestNormal-1, smallestNormal,
		f.largestCode, f.largestCode-rng.Uint64N(smallestNormal),
		firstNotFinite, firstNotFinite+rng.Uint64N(max(1, f.signBit()-firstNotFinite)),
		rng.Uint64N(f.signBit()), rng.Uint64N(f.signBit()))
}

func randomSign(rng *rand.Rand, f *format) uint64 { return rng.Uint64() & f.signBit() }

func pick[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

// between includes both bounds.
func between(rng *rand.Rand, low, high int) int { return low + rng.IntN(high-low+1) }
