package main

import (
	"math"

	"github.com/mmcloughlin/avo/operand"
)

// layout says how elements travel between memory and accumulators. They do so in units: the bytes that
// one instruction loads or stores.
type layout struct {
	elementBytes int
	floatBytes   int // of an accumulator's lane; 0 for integers
	accumulators int // per unit

	// widen converts a unit, in memory or a register, and returns one operand per accumulator. Those are
	// the registers of dst, or the unit itself if it needs no conversion.
	widen func(e *emitter, unit operand.Op, dst []vector) []operand.Op
	// narrow leaves the finished unit in the low bytes of acc[0].
	narrow func(e *emitter, acc []vector)
}

func (l layout) unitBytes(set isa) int {
	return set.vectorBytes * l.accumulators * l.elementBytes / max(l.floatBytes, l.elementBytes)
}

func unconverted(_ *emitter, unit operand.Op, _ []vector) []operand.Op { return []operand.Op{unit} }

func integerLayout(bytes int) layout {
	return layout{elementBytes: bytes, accumulators: 1, widen: unconverted, narrow: func(*emitter, []vector) {}}
}

func floatLayout(bytes int) layout {
	return layout{
		elementBytes: bytes, floatBytes: bytes, accumulators: 1,
		widen:  unconverted,
		narrow: func(e *emitter, acc []vector) { e.canonicalizeNaN(bytes, acc[0]) },
	}
}

func (e *emitter) canonicalizeNaN(laneBytes int, acc vector) {
	isNaN := e.compareFloats(laneBytes, unordered, acc, acc)
	if laneBytes == 8 {
		e.replace(8, isNaN, e.splat64(math.MaxInt64), acc)
	} else {
		e.replace(4, isNaN, e.splat32(math.MaxInt32), acc)
	}
}

var float16Layout = layout{
	elementBytes: 2, floatBytes: 4, accumulators: 1,
	widen: func(e *emitter, unit operand.Op, dst []vector) []operand.Op {
		e.VCVTPH2PS(unit, dst[0])
		return []operand.Op{dst[0]}
	},
	narrow: func(e *emitter, acc []vector) {
		const toNearestEven = operand.U8(0)
		e.canonicalizeNaN(4, acc[0]) // the conversion keeps a NaN's top bits
		e.VCVTPS2PH(toNearestEven, acc[0], low(acc[0], e.vectorBytes/2))
	},
}

// bfloat16Layout keeps even and odd elements in separate accumulators, which needs no shuffles. It avoids
// AVX-512's conversion instruction because that flushes denormals.
var bfloat16Layout = layout{
	elementBytes: 2, floatBytes: 4, accumulators: 2,
	widen: func(e *emitter, unit operand.Op, dst []vector) []operand.Op {
		even, odd := dst[0], dst[1]
		pairs := e.inRegister(unit, odd)
		e.VPSLLD(operand.U8(16), pairs, even)
		e.and(e.splat32(0xffff0000), pairs, odd)
		return []operand.Op{even, odd}
	},
	narrow: func(e *emitter, acc []vector) {
		for _, wide := range acc {
			isNaN := e.compareFloats(4, unordered, wide, wide)
			lastPlace := e.scratch(0)
			e.VPSRLD(operand.U8(16), wide, lastPlace)
			e.and(e.splat32(1), lastPlace, lastPlace)
			e.VPADDD(e.splat32(0x7fff), wide, wide)
			e.VPADDD(lastPlace, wide, wide)
			e.replace(4, isNaN, e.splat32(math.MaxInt32), wide)
		}
		even, odd := acc[0], acc[1]
		e.VPSRLD(operand.U8(16), even, even)
		e.and(e.splat32(0xffff0000), odd, odd)
		e.or(odd, even, even)
	},
}
