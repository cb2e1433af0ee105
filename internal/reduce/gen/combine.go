package main

import "github.com/mmcloughlin/avo/operand"

// combiner emits acc = acc op x, where x is a register or memory. It may overwrite the scratch registers.
type combiner func(e *emitter, x operand.Op, acc vector)

type extreme int

const (
	minimum extreme = iota
	maximum
)

type instruction = func(...operand.Op)

func bitwise(emit func(e *emitter, x, y, dst operand.Op)) combiner {
	return func(e *emitter, x operand.Op, acc vector) { emit(e, x, acc, acc) }
}

func addIntegers(laneBytes int) combiner {
	return func(e *emitter, x operand.Op, acc vector) {
		map[int]instruction{1: e.VPADDB, 4: e.VPADDD, 8: e.VPADDQ}[laneBytes](x, acc, acc)
	}
}

func multiplyIntegers(laneBytes int) combiner {
	return func(e *emitter, x operand.Op, acc vector) {
		switch {
		case laneBytes == 1:
			e.multiplyBytes(e.inRegister(x, e.scratch(0)), acc)
		case laneBytes == 4:
			e.VPMULLD(x, acc, acc)
		case e.isa == avx512:
			e.VPMULLQ(x, acc, acc)
		default:
			e.multiplyQuadwordsByHalves(e.inRegister(x, e.scratch(0)), acc)
		}
	}
}

// multiplyBytes multiplies words twice, once for the even bytes and once for the odd.
func (e *emitter) multiplyBytes(x operand.Op, acc vector) {
	odd, oddAcc := e.scratch(1), e.scratch(2)
	e.VPSRLW(operand.U8(8), x, odd)
	e.and(e.splat16(0xff00), acc, oddAcc)
	e.VPMULLW(oddAcc, odd, odd)
	e.VPMULLW(x, acc, acc)
	e.and(e.splat16(0x00ff), acc, acc)
	e.or(odd, acc, acc)
}

func (e *emitter) multiplyQuadwordsByHalves(x operand.Op, acc vector) {
	cross, otherCross := e.scratch(1), e.scratch(2)
	e.VPSRLQ(operand.U8(32), x, cross)
	e.VPMULUDQ(acc, cross, cross)
	e.VPSRLQ(operand.U8(32), acc, otherCross)
	e.VPMULUDQ(x, otherCross, otherCross)
	e.VPADDQ(otherCross, cross, cross)
	e.VPSLLQ(operand.U8(32), cross, cross)
	e.VPMULUDQ(x, acc, acc)
	e.VPADDQ(cross, acc, acc)
}

func selectInteger(typ string, keep extreme) combiner {
	return func(e *emitter, x operand.Op, acc vector) {
		if e.isa == avx2 && (typ == "Int64" || typ == "Uint64") {
			e.selectQuadwordByComparison(typ == "Uint64", keep, e.inRegister(x, e.scratch(0)), acc)
			return
		}
		map[string][2]instruction{
			"Int8":   {minimum: e.VPMINSB, maximum: e.VPMAXSB},
			"Uint8":  {minimum: e.VPMINUB, maximum: e.VPMAXUB},
			"Int32":  {minimum: e.VPMINSD, maximum: e.VPMAXSD},
			"Uint32": {minimum: e.VPMINUD, maximum: e.VPMAXUD},
			"Int64":  {minimum: e.VPMINSQ, maximum: e.VPMAXSQ},
			"Uint64": {minimum: e.VPMINUQ, maximum: e.VPMAXUQ},
		}[typ][keep](x, acc, acc)
	}
}

func (e *emitter) selectQuadwordByComparison(unsigned bool, keep extreme, x operand.Op, acc vector) {
	better := e.scratch(1)
	if keep == maximum {
		e.VPCMPGTQ(acc, x, better)
	} else {
		e.VPCMPGTQ(x, acc, better)
	}
	if unsigned {
		// The signed answer is wrong exactly when the top bits differ, and the blend reads only that bit.
		e.xor(x, better, better)
		e.xor(acc, better, better)
	}
	e.VBLENDVPD(better, x, acc, acc)
}

func addFloats(laneBytes int) combiner {
	return func(e *emitter, x operand.Op, acc vector) {
		map[int]instruction{4: e.VADDPS, 8: e.VADDPD}[laneBytes](x, acc, acc)
	}
}

func multiplyFloats(laneBytes int) combiner {
	return func(e *emitter, x operand.Op, acc vector) {
		map[int]instruction{4: e.VMULPS, 8: e.VMULPD}[laneBytes](x, acc, acc)
	}
}

// selectFloat builds on the hardware's min and max, which return acc if either operand is NaN or the two
// are equal. That is wrong when acc is the NaN, and when the operands are zeros of opposite sign.
func selectFloat(laneBytes int, keep extreme) combiner {
	return func(e *emitter, source operand.Op, acc vector) {
		x, merged := e.inRegister(source, e.scratch(0)), e.scratch(1)
		e.replace(laneBytes, e.compareFloats(laneBytes, unordered, acc, acc), x, acc)

		tied := e.compareFloats(laneBytes, equal, x, acc)
		if keep == maximum {
			e.and(x, acc, merged)
		} else {
			e.or(x, acc, merged)
		}
		map[int][2]instruction{
			4: {minimum: e.VMINPS, maximum: e.VMAXPS},
			8: {minimum: e.VMINPD, maximum: e.VMAXPD},
		}[laneBytes][keep](acc, x, acc)
		e.replace(laneBytes, tied, merged, acc)
	}
}
