package main

import (
	"math"

	"github.com/mmcloughlin/avo/operand"
)

// The packed layouts. Package quant's portable.go says the same in Go.

const (
	infinity   = 0xff << 23
	leastScale = 1 << 23
)

func (e *emitter) readScale(p place) {
	e.VPBROADCASTW(p.scales, scale)
	e.VPSLLD(operand.U8(16), scale, scale)
}

func readInt8(e *emitter, p place) {
	e.readScale(p)
	for i, v := range values {
		e.VPMOVSXBD(p.data.Offset(lanes*i), v)
		e.VCVTDQ2PS(v, v)
		e.VMULPS(scale, v, v)
	}
}

// readFP8 moves the fields into a float16's, which makes the value 256 times too small. A scale is at most
// 1/256 of a float32, so it can make up for that. No message holds the code of NaN.
func readFP8(e *emitter, p place) {
	e.readScale(p)
	e.VMULPS(e.float(256), scale, scale)
	for i := 0; i < len(values); i += 2 {
		e.VPMOVSXBW(p.data.Offset(lanes*i), first)
		e.VPSLLW(operand.U8(7), first, first)
		e.VPAND(e.bits(0xbfffbfff), first, first)
		e.VEXTRACTI128(operand.U8(1), first, second.AsX())
		e.VCVTPH2PS(first.AsX(), values[i])
		e.VCVTPH2PS(second.AsX(), values[i+1])
	}
	for _, v := range values {
		e.VMULPS(scale, v, v)
	}
}

// writeScale overwrites the values, fills nextSpoiled, and leaves the scale's reciprocal in nextScale.
func (e *emitter) writeScale(to operand.Mem, factor float32) {
	for _, v := range values {
		e.VPAND(e.bits(math.MaxInt32), v, v)
	}
	e.VPMAXSD(values[0], values[1], nextScale)
	e.VPMAXSD(values[2], values[3], first)
	e.VPMAXSD(first, nextScale, nextScale)
	e.VPERM2I128(operand.U8(1), nextScale, nextScale, first)
	e.VPMAXSD(first, nextScale, nextScale)
	for _, swap := range []operand.U8{0b01_00_11_10, 0b10_11_00_01} {
		e.VPSHUFD(swap, nextScale, first)
		e.VPMAXSD(first, nextScale, nextScale)
	}
	e.VPCMPGTD(e.bits(infinity-1), nextScale, nextSpoiled)
	e.VMULPS(e.float(factor), nextScale, nextScale)
	e.VPOR(nextSpoiled, nextScale, nextScale)
	e.VPAND(e.bits(0x7fff0000), nextScale, nextScale)
	e.VPMAXSD(e.bits(leastScale), nextScale, nextScale)
	e.VPEXTRW(operand.U8(1), nextScale.AsX(), to)
	e.VMOVUPS(e.float(1), first)
	e.VDIVPS(nextScale, first, nextScale)
}

// packBytes saturates each lane to a signed byte, and overwrites its sources. writeCodes restores the order.
func (e *emitter) packBytes(from [4]vector, to vector) {
	e.VPACKSSDW(from[1], from[0], from[0])
	e.VPACKSSDW(from[3], from[2], from[2])
	e.VPACKSSWB(from[2], from[0], to)
}

func (e *emitter) writeCodes(p place, codes vector) {
	e.orderCodes(codes)
	e.VMOVDQU(codes, p.data)
}

// orderCodes also clears those of a spoiled block.
func (e *emitter) orderCodes(codes vector) {
	e.VPANDN(codes, spoiled, codes)
	e.VMOVDQU(e.constant("unpack_order", func(i int) uint32 { return uint32(i/2 + i%2*4) }), second)
	e.VPERMD(codes, second, codes)
}

func (e *emitter) roundValues() {
	for _, v := range values {
		e.VMULPS(scale, v, v)
		e.VCVTPS2DQ(v, v)
	}
}

func writeInt8(e *emitter, p place) {
	e.roundValues()
	e.packBytes(values, first)
	e.writeCodes(p, first)
}

func writeFP8(e *emitter, p place) {
	const dropped, leastNormal = 20, (127 - 6) << 23
	for i, v := range values {
		e.VPAND(e.bits(math.MaxInt32), v, magnitudes[i])
	}
	e.packBytes(values, signs) // saturation keeps the sign
	e.VPAND(e.bits(0x80808080), signs, signs)
	for _, m := range magnitudes {
		e.VMULPS(scale, m, m)
		e.VPAND(e.bits(infinity), m, first)
		e.VPMAXSD(e.bits(leastNormal), first, first)
		// The large number's low bits hold the code's exponent, so the sum's hold the whole code.
		e.VPSRLD(operand.U8(dropped), first, second)
		e.VPADDD(e.bits(dropped<<23-leastNormal>>dropped), first, first)
		e.VPADDD(second, first, first)
		e.VADDPS(first, m, m)
		e.VPAND(e.bits(0x7f), m, m)
	}
	e.packBytes(magnitudes, first)
	e.VPOR(signs, first, first)
	e.writeCodes(p, first)
}
