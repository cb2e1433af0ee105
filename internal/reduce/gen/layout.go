package main

import "github.com/mmcloughlin/avo/operand"

// layout says how elements travel between memory and accumulators. They do so in units: the bytes that
// one instruction loads or stores.
type layout struct {
	elementBytes int
	floatBytes   int // of an accumulator's lane; 0 for integers
	accumulators int // per unit
	// wideNaN is 64 bits of the accumulator value that narrows to the canonical NaN, or 0 if narrow needs no help.
	wideNaN uint64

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

func alreadyNarrow(*emitter, []vector) {}

func integerLayout(bytes int) layout {
	return layout{elementBytes: bytes, accumulators: 1, widen: unconverted, narrow: alreadyNarrow}
}

var float32Layout = layout{
	elementBytes: 4, floatBytes: 4, accumulators: 1, wideNaN: 0x7fffffff_7fffffff,
	widen: unconverted, narrow: alreadyNarrow,
}

var float64Layout = layout{
	elementBytes: 8, floatBytes: 8, accumulators: 1, wideNaN: 0x7fffffffffffffff,
	widen: unconverted, narrow: alreadyNarrow,
}

var float16Layout = layout{
	elementBytes: 2, floatBytes: 4, accumulators: 1, wideNaN: 0x7fffffff_7fffffff,
	widen: func(e *emitter, unit operand.Op, dst []vector) []operand.Op {
		e.VCVTPH2PS(unit, dst[0])
		return []operand.Op{dst[0]}
	},
	narrow: func(e *emitter, acc []vector) {
		const toNearestEven = operand.U8(0)
		e.VCVTPS2PH(toNearestEven, acc[0], low(acc[0], e.vectorBytes/2))
	},
}

// bfloat16Layout keeps even and odd elements in separate accumulators, which needs no shuffles. It avoids
// AVX-512's conversion instruction because that flushes denormals.
var bfloat16Layout = layout{
	elementBytes: 2, floatBytes: 4, accumulators: 2, wideNaN: 0x7fff0000_7fff0000,
	widen: func(e *emitter, unit operand.Op, dst []vector) []operand.Op {
		even, odd := dst[0], dst[1]
		pairs := e.inRegister(unit, odd)
		e.VPSLLD(operand.U8(16), pairs, even)
		e.and(e.splat32(0xffff0000), pairs, odd)
		return []operand.Op{even, odd}
	},
	narrow: func(e *emitter, acc []vector) {
		for _, wide := range acc {
			lastPlace := e.scratch(0)
			e.VPSRLD(operand.U8(16), wide, lastPlace)
			e.and(e.splat32(1), lastPlace, lastPlace)
			e.VPADDD(e.splat32(0x7fff), wide, wide)
			e.VPADDD(lastPlace, wide, wide)
		}
		even, odd := acc[0], acc[1]
		e.VPSRLD(operand.U8(16), even, even)
		if e.isa == avx2 {
			e.VPBLENDW(operand.U8(0b10101010), odd, even, even)
			return
		}
		e.and(e.splat32(0xffff0000), odd, odd)
		e.or(odd, even, even)
	},
}
