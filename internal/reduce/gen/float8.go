package main

import (
	"math"

	"github.com/mmcloughlin/avo/operand"
)

// float8 describes an 8-bit float format.
type float8 struct {
	mantissaBits, bias uint32
	largest            uint32 // finite value, as float32 bits
}

var e4m3 = float8{mantissaBits: 3, bias: 7, largest: math.Float32bits(448)}

func float8Layout(widen func(e *emitter, unit operand.Op, dst vector), format float8) layout {
	return layout{
		elementBytes: 1, floatBytes: 4, accumulators: 1,
		widen: func(e *emitter, unit operand.Op, dst []vector) []operand.Op {
			widen(e, unit, dst[0])
			return []operand.Op{dst[0]}
		},
		narrow: func(e *emitter, acc []vector) {
			e.roundToFloat8(format, acc[0])
			e.packLowBytes(acc[0])
		},
	}
}

// widenE5M2 relies on the format being the top byte of a float16.
func widenE5M2(e *emitter, unit operand.Op, dst vector) {
	halves := low(dst, e.vectorBytes/2)
	e.VPMOVZXBW(unit, halves)
	e.VPSLLW(operand.U8(8), halves, halves)
	e.VCVTPH2PS(halves, dst)
}

// widenE4M3 moves the fields into a float16's and then corrects for the difference of the biases.
func widenE4M3(e *emitter, unit operand.Op, dst vector) {
	halves, topExponentBit := low(dst, e.vectorBytes/2), low(e.scratch(0), e.vectorBytes/2)
	e.VPMOVSXBW(unit, halves)
	e.VPSLLW(operand.U8(7), halves, halves)

	// The top exponent bit now holds a copy of the sign, but should be set for NaN alone. NaN is the one
	// magnitude whose increment carries into that bit.
	e.VPADDW(e.splat16(1<<7), halves, topExponentBit)
	e.and(e.splat16(1<<14), topExponentBit, topExponentBit)
	e.xor(topExponentBit, halves, halves)

	e.VCVTPH2PS(halves, dst)
	e.VMULPS(e.splat32(math.Float32bits(1<<(15-7))), dst, dst)
}

// roundToFloat8 leaves each lane's code in its low byte. It is the method of package reduce's narrowTo.
func (e *emitter) roundToFloat8(format float8, acc vector) {
	const mantissaBits32, bias32 = 23, 127
	droppedBits := mantissaBits32 - format.mantissaBits
	minNormal := e.splat32((bias32 + 1 - format.bias) << mantissaBits32)
	sign, exponent, large := e.scratch(0), e.scratch(1), e.scratch(2)

	isNaN := e.compareFloats(4, unordered, acc, acc)
	e.VPSRLD(operand.U8(24), acc, sign)
	e.and(e.splat32(0x80), sign, sign)
	e.and(e.splat32(math.MaxInt32), acc, acc)
	e.VPMINSD(e.splat32(format.largest), acc, acc)

	e.and(e.splat32(0xff<<mantissaBits32), acc, exponent)
	e.VPMAXSD(minNormal, exponent, exponent)
	e.VPADDD(e.splat32(droppedBits<<mantissaBits32), exponent, large)
	e.VADDPS(large, acc, acc)
	e.VPSUBD(large, acc, acc)

	e.VPSUBD(minNormal, exponent, exponent)
	e.VPSRLD(operand.U8(droppedBits), exponent, exponent)
	e.VPADDD(exponent, acc, acc)
	e.or(sign, acc, acc)
	e.replace(4, isNaN, e.splat32(0x7f), acc)
}

// packLowBytes gathers 32-bit lanes, each below 256, into the low quarter of v.
func (e *emitter) packLowBytes(v vector) {
	if e.isa == avx512 {
		e.VPMOVDB(v, v.AsX())
		return
	}
	upper := e.scratch(0).AsX()
	e.VEXTRACTI128(operand.U8(1), v, upper)
	e.VPACKUSDW(upper, v.AsX(), v.AsX())
	e.VPACKUSWB(v.AsX(), v.AsX(), v.AsX())
}
