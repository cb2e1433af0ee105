package main

import "github.com/mmcloughlin/avo/operand"

// The layouts of four and six bits. Vector i of a block has its nibbles in half i%2 of the first plane, at bit
// 4*(i/2), and its top bits at bit 2*i of the second.

func readInt4(e *emitter, p place) {
	e.readScale(p)
	for i, v := range values {
		e.VPMOVZXBD(p.data.Offset(lanes*(i%2)), v)
		e.VPSLLD(operand.U8(28-4*(i/2)), v, v)
		e.VPSRAD(operand.U8(28), v, v)
		e.VCVTDQ2PS(v, v)
		e.VMULPS(scale, v, v)
	}
}

func readInt6(e *emitter, p place) {
	e.readScale(p)
	e.VPMOVZXBD(p.tops, second)
	for i, v := range values {
		e.VPMOVZXBD(p.data.Offset(lanes*(i%2)), v)
		if i < 2 {
			e.VPAND(e.bits(0x0f), v, v)
		} else {
			e.VPSRLD(operand.U8(4), v, v)
		}
		e.VPSLLD(operand.U8(30-2*i), second, first)
		e.VPSRAD(operand.U8(26), first, first)
		e.VPAND(e.bits(^uint32(0x0f)), first, first)
		e.VPOR(first, v, v)
		e.VCVTDQ2PS(v, v)
		e.VMULPS(scale, v, v)
	}
}

// writeNibbles overwrites the values. It leaves the bytes of tops, which is not first, at the start of first's upper half.
func (e *emitter) writeNibbles(p place, tops vector) {
	for i, low := range values[:2] {
		high := values[i+2]
		e.VPAND(e.bits(0x0f), low, low)
		e.VPSLLD(operand.U8(4), high, high)
		e.VPAND(e.bits(0xf0), high, high)
		e.VPOR(high, low, low)
	}
	e.VPACKUSDW(values[1], values[0], first)
	e.VPACKUSDW(tops, tops, tops)
	e.VPACKUSWB(tops, first, first)
	e.orderCodes(first)
	e.VMOVDQU(first.AsX(), p.data)
}

func writeInt4(e *emitter, p place) {
	e.roundValues()
	e.writeNibbles(p, values[3])
}

func writeInt6(e *emitter, p place) {
	e.roundValues()
	tops := magnitudes[0]
	e.VPXOR(tops, tops, tops)
	for i, v := range values {
		e.VPAND(e.bits(0x30), v, first)
		e.VPSLLD(operand.U8(2*i), first, first)
		e.VPOR(first, tops, tops)
	}
	e.VPSRLD(operand.U8(4), tops, tops)
	e.writeNibbles(p, tops)
	e.VEXTRACTI128(operand.U8(1), first, first.AsX())
	e.VMOVQ(first.AsX(), p.tops)
}
