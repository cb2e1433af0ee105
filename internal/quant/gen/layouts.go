package main

import (
	"math"

	"github.com/mmcloughlin/avo/operand"
)

// layout moves a block between memory and the values registers. Its name is package quant's, without "as".
type layout struct {
	name string
	// A block has so many bytes in its first plane, and in that of the top bits.
	dataBytes, topBytes int
	read, write         func(*emitter, place)
	// factor turns a block's largest magnitude into its scale, in a packed layout.
	factor float32
}

func (l layout) packed() bool { return l.factor != 0 }

var layouts = []layout{
	{"Float32", 128, 0, readFloat32, writeFloat32, 0},
	{"Float16", 64, 0, readFloat16, writeFloat16, 0},
	{"BFloat16", 64, 0, readBFloat16, writeBFloat16, 0},
	{"FP8", 32, 0, readFP8, writeFP8, 1.0 / 256},
	{"Int8", 32, 0, readInt8, writeInt8, 1 / 126.5},
	{"Int6", 16, 8, readInt6, writeInt6, 1.0 / 31},
	{"Int4", 16, 0, readInt4, writeInt4, 1.0 / 7},
}

func addToSum(e *emitter, p place) {
	for i, v := range values {
		e.VADDPS(p.data.Offset(4*lanes*i), v, v)
		e.VMOVUPS(v, p.data.Offset(4*lanes*i))
	}
}

// canonical replaces any NaN in v.
func (e *emitter) canonical(v vector, nan uint32) {
	const unordered = operand.U8(3)
	e.VCMPPS(unordered, v, v, first)
	e.VBLENDVPS(first, e.bits(nan), v, v)
}

func readFloat32(e *emitter, p place) {
	for i, v := range values {
		e.VMOVUPS(p.data.Offset(4*lanes*i), v)
	}
}

func writeFloat32(e *emitter, p place) {
	for i, v := range values {
		e.canonical(v, math.MaxInt32)
		e.VMOVUPS(v, p.data.Offset(4*lanes*i))
	}
}

func readFloat16(e *emitter, p place) {
	for i, v := range values {
		e.VCVTPH2PS(p.data.Offset(2*lanes*i), v)
	}
}

func writeFloat16(e *emitter, p place) {
	const toNearest = operand.U8(0)
	for i, v := range values {
		e.canonical(v, math.MaxInt32)
		e.VCVTPS2PH(toNearest, v, p.data.Offset(2*lanes*i))
	}
}

func readBFloat16(e *emitter, p place) {
	for i, v := range values {
		e.VPMOVZXWD(p.data.Offset(2*lanes*i), v)
		e.VPSLLD(operand.U8(16), v, v)
	}
}

func writeBFloat16(e *emitter, p place) {
	for _, v := range values {
		e.canonical(v, 0x7fff0000) // which rounding leaves as it is
		e.VPSRLD(operand.U8(16), v, first)
		e.VPAND(e.bits(1), first, first)
		e.VPADDD(e.bits(0x7fff), v, v)
		e.VPADDD(first, v, v)
		e.VPSRLD(operand.U8(16), v, v)
	}
	for i := 0; i < len(values); i += 2 {
		e.VPACKUSDW(values[i+1], values[i], first)
		e.VPERMQ(operand.U8(0b11_01_10_00), first, first)
		e.VMOVDQU(first, p.data.Offset(2*lanes*i))
	}
}
