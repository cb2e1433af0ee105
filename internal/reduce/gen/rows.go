package main

import (
	"go/types"
	"math"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The passes of RMSNorm, for AVX2. Package reduce's rowRoutines says what they do.

const (
	normBlock = 64
	normLanes = 8
)

var floatType = types.Typ[types.Float32]

type rowType struct {
	name string
	layout
}

func (e *emitter) rows() {
	for _, t := range []rowType{{"Float32", float32Layout}, {"Float16", float16Layout}, {"BFloat16", bfloat16Layout}} {
		e.squares(t)
		e.peak(t)
		e.normalise(t)
		e.quantise(t)
		e.weightedSum(t)
	}
}

// rowFunction begins a function of some pointers, a count and some floats. It returns the pointers, and leaves the floats
// in every lane of the operands' registers.
func (e *emitter) rowFunction(name string, pointers []string, floats ...string) (at []operand.Mem) {
	var parameters []*types.Var
	for _, pointer := range pointers {
		parameters = append(parameters, parameter(pointer, pointerType))
	}
	parameters = append(parameters, parameter("count", intType))
	for _, float := range floats {
		parameters = append(parameters, parameter(float, floatType))
	}
	e.function(name, parameters...)
	for _, pointer := range pointers {
		at = append(at, operand.Mem{Base: e.argument(e.Param(pointer))})
	}
	for i, float := range floats {
		e.VBROADCASTSS(e.address(e.Param(float)), e.vector(firstOperand+i))
	}
	return at
}

// forEachBlock repeats the body, and moves each pointer on by its stride.
func (e *emitter) forEachBlock(at []operand.Mem, strides []int, body func()) {
	count, next := e.argument(e.Param("count")), e.newLabel("next")
	e.place(next)
	body()
	for i, stride := range strides {
		if stride != 0 {
			e.ADDQ(operand.U32(stride), at[i].Base)
		}
	}
	e.SUBQ(operand.U8(normBlock), count)
	e.JG(next)
}

func (e *emitter) leave() {
	e.VZEROUPPER()
	e.RET()
}

// loadInOrder widens a block's i-th vector of elements.
func (e *emitter) loadInOrder(t rowType, block operand.Mem, i int, v vector) {
	from := block.Offset(i * normLanes * t.elementBytes)
	if t.accumulators == 2 {
		e.VPMOVZXWD(from, v)
		e.VPSLLD(operand.U8(16), v, v)
	} else {
		e.inRegister(t.widen(e, from, []vector{v})[0], v)
	}
}

// widenUnit takes a block's i-th unit into the registers from the given one on.
func (e *emitter) widenUnit(t rowType, block operand.Mem, i, first int) (values []vector) {
	for j := range t.accumulators {
		values = append(values, e.vector(first+j))
	}
	e.inRegister(t.widen(e, block.Offset(i*t.unitBytes(e.isa)), values)[0], values[0])
	return values
}

func (e *emitter) units(t rowType) int { return normBlock * t.elementBytes / t.unitBytes(e.isa) }

func (e *emitter) squares(t rowType) {
	at := e.rowFunction("squares"+t.name, []string{"dst", "src"})
	e.forEachBlock(at, []int{4, normBlock * t.elementBytes}, func() {
		for i := range e.units(t) {
			values := e.widenUnit(t, at[1], i, i)
			for j, v := range values {
				if e.VMULPS(v, v, v); j > 0 { // the odd elements, which are the even ones' neighbours
					e.VADDPS(v, values[0], values[0])
				}
			}
		}
		for i := 0; i < e.units(t); i += 4 {
			a, b, c, d := e.vector(i), e.vector(i+1), e.vector(i+2), e.vector(i+3)
			e.VHADDPS(b, a, a)
			e.VHADDPS(d, c, c)
			e.VHADDPS(c, a, a)
			e.VEXTRACTF128(operand.U8(1), a, b.AsX())
			if e.VADDPS(b.AsX(), a.AsX(), a.AsX()); i > 0 { // one lane for each of the four vectors
				e.VHADDPS(a.AsX(), reg.X0, reg.X0)
			}
		}
		e.VHADDPS(reg.X0, reg.X0, reg.X0)
		e.VHADDPS(reg.X0, reg.X0, reg.X0)
		e.VMOVSS(reg.X0, at[0])
	})
	e.leave()
}

func (e *emitter) peak(t rowType) {
	at, largest := e.rowFunction("peak"+t.name, []string{"dst", "src"}), e.vector(firstOperand)
	e.xor(largest, largest, largest)
	e.forEachBlock(at, []int{0, normBlock * t.elementBytes}, func() {
		for i := range e.units(t) {
			for _, v := range e.widenUnit(t, at[1], i, 0) {
				e.and(e.splat32(math.MaxInt32), v, v)
				e.VPMAXSD(v, largest, largest)
			}
		}
	})
	e.VEXTRACTI128(operand.U8(1), largest, reg.X0)
	e.VPMAXSD(largest.AsX(), reg.X0, reg.X0)
	for _, swap := range []operand.U8{0b01_00_11_10, 0b10_11_00_01} {
		e.VPSHUFD(swap, reg.X0, reg.X1)
		e.VPMAXSD(reg.X1, reg.X0, reg.X0)
	}
	e.VMOVSS(reg.X0, at[0])
	e.leave()
}

func (e *emitter) normalise(t rowType) {
	at := e.rowFunction("normalise"+t.name, []string{"dst", "src", "weights"}, "offset", "factor")
	offset, factor, stride := e.vector(firstOperand), e.vector(firstOperand+1), normBlock*t.elementBytes
	e.forEachBlock(at, []int{stride, stride, stride}, func() {
		for i := range e.units(t) {
			values, gains := e.widenUnit(t, at[1], i, 0), e.widenUnit(t, at[2], i, 2)
			for j, v := range values {
				e.VADDPS(offset, gains[j], gains[j])
				e.VMULPS(gains[j], v, v)
				e.VMULPS(factor, v, v)
				e.replace(4, e.compareFloats(4, unordered, v, v), e.splat64(t.wideNaN), v)
			}
			t.narrow(e, values)
			e.VMOVUPS(low(values[0], t.unitBytes(e.isa)), at[0].Offset(i*t.unitBytes(e.isa)))
		}
	})
	e.leave()
}

func (e *emitter) quantise(t rowType) {
	at, v := e.rowFunction("quantise"+t.name, []string{"dst", "src"}, "reciprocal"), e.vector(0)
	e.forEachBlock(at, []int{normBlock, normBlock * t.elementBytes}, func() {
		for i := range normBlock / normLanes {
			e.loadInOrder(t, at[1], i, v)
			e.VMULPS(e.vector(firstOperand), v, v)
			e.roundToFloat8(e4m3, v)
			e.packLowBytes(v)
			e.VMOVQ(v.AsX(), at[0].Offset(i*normLanes))
		}
	})
	e.leave()
}
