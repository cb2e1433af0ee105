package oracle

import (
	"math"
	"slices"

	"github.com/shoal/shoal/internal/reduce"
)

// format describes a floating-point type. A code is an element's bits.
type format struct {
	exponentBits, mantissaBits int
	largestCode                uint64 // of the largest finite value
	hasInfinity, saturates     bool
	// fnuz formats have a bias one higher, and their NaN in the place of negative zero.
	fnuz bool

	// ladder, for types of up to 16 bits, holds the value of every code from 0 to largestCode, then the
	// value that would come next if the range went on.
	ladder []float64
}

var formats = [reduce.NumTypes]*format{
	reduce.Float64:    {exponentBits: 11, mantissaBits: 52, largestCode: 0x7fefffffffffffff, hasInfinity: true},
	reduce.Float32:    {exponentBits: 8, mantissaBits: 23, largestCode: 0x7f7fffff, hasInfinity: true},
	reduce.Float16:    withLadder(format{exponentBits: 5, mantissaBits: 10, largestCode: 0x7bff, hasInfinity: true}),
	reduce.BFloat16:   withLadder(format{exponentBits: 8, mantissaBits: 7, largestCode: 0x7f7f, hasInfinity: true}),
	reduce.Float8E4M3: withLadder(format{exponentBits: 4, mantissaBits: 3, largestCode: 0x7e, saturates: true}),
	reduce.Float8E5M2: withLadder(format{exponentBits: 5, mantissaBits: 2, largestCode: 0x7b, hasInfinity: true, saturates: true}),

	reduce.Float8E4M3FNUZ: withLadder(format{exponentBits: 4, mantissaBits: 3, largestCode: 0x7f, saturates: true, fnuz: true}),
	reduce.Float8E5M2FNUZ: withLadder(format{exponentBits: 5, mantissaBits: 2, largestCode: 0x7f, saturates: true, fnuz: true}),
}

func withLadder(f format) *format {
	f.ladder = make([]float64, f.largestCode+2)
	for code := range f.ladder {
		exponent, significand := code>>f.mantissaBits, code%(1<<f.mantissaBits)
		if exponent > 0 {
			significand += 1 << f.mantissaBits
		}
		f.ladder[code] = math.Ldexp(float64(significand), max(exponent, 1)-f.bias()-f.mantissaBits)
	}
	return &f
}

func (f *format) width() int      { return 1 + f.exponentBits + f.mantissaBits }
func (f *format) signBit() uint64 { return 1 << (f.width() - 1) }

func (f *format) bias() int {
	if f.fnuz {
		return 1 << (f.exponentBits - 1)
	}
	return 1<<(f.exponentBits-1) - 1
}

// roundToAccumulator rounds to the type in which this format's reductions run.
func (f *format) roundToAccumulator(v float64) float64 {
	if f.width() == 64 {
		return v
	}
	return float64(float32(v))
}

func (f *format) decode(code uint64) float64 {
	switch f.width() {
	case 64:
		return math.Float64frombits(code)
	case 32:
		return float64(math.Float32frombits(uint32(code)))
	}
	sign := 1 - 2*float64(code>>(f.width()-1))
	switch magnitude := code &^ f.signBit(); {
	case f.fnuz && code == f.signBit():
		return math.NaN()
	case magnitude <= f.largestCode:
		return sign * f.ladder[magnitude]
	case magnitude == f.largestCode+1 && f.hasInfinity:
		return math.Inf(int(sign))
	default:
		return math.NaN()
	}
}

func (f *format) encode(v float64) uint64 {
	switch {
	case math.IsNaN(v) && f.fnuz:
		return f.signBit()
	case math.IsNaN(v):
		return f.signBit() - 1
	case f.width() == 64:
		return math.Float64bits(v)
	case f.width() == 32:
		return uint64(math.Float32bits(float32(v)))
	}
	code := f.nearestRung(math.Abs(v))
	if f.saturates {
		code = min(code, f.largestCode)
	}
	if math.Signbit(v) && (code != 0 || !f.fnuz) {
		code |= f.signBit()
	}
	return code
}

// nearestRung breaks ties toward the even code. The top rung's code is that of infinity.
func (f *format) nearestRung(magnitude float64) uint64 {
	above, found := slices.BinarySearch(f.ladder, magnitude)
	if found {
		return uint64(above)
	}
	if above == len(f.ladder) {
		return uint64(above - 1)
	}
	midpoint := (f.ladder[above-1] + f.ladder[above]) / 2
	if magnitude > midpoint || (magnitude == midpoint && above%2 == 0) {
		return uint64(above)
	}
	return uint64(above - 1)
}
