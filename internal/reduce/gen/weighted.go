package main

import "github.com/mmcloughlin/avo/operand"

// weightedSum emits the routine of package reduce's WeightedSum, for at least one term.
func (e *emitter) weightedSum(t rowType) {
	e.function("weightedSum"+t.name, parameter("dst", pointerType), parameter("terms", pointersType),
		parameter("weights", pointerType), parameter("bytes", intType))
	dst, weights, bytes := e.argument(e.Param("dst")), e.argument(e.Param("weights")), e.argument(e.Param("bytes"))
	terms, count := e.argument(e.Param("terms").Base()), e.argument(e.Param("terms").Len())
	done, index, term, weight := e.GP64(), e.GP64(), e.GP64(), e.scratch(1)
	nextBlock, nextTerm := e.newLabel("block"), e.newLabel("term")

	e.XORQ(done, done)
	e.place(nextBlock)
	for i := range maxAccumulators {
		e.xor(e.vector(i), e.vector(i), e.vector(i))
	}
	e.XORQ(index, index)
	e.place(nextTerm)
	e.MOVQ(operand.Mem{Base: terms, Index: index, Scale: 8}, term)
	e.VBROADCASTSS(operand.Mem{Base: weights, Index: index, Scale: 4}, weight)
	for unit := range e.units(t) {
		for i, v := range e.widenUnit(t, operand.Mem{Base: term, Index: done, Scale: 1}, unit, firstOperand) {
			sum := e.vector(unit*t.accumulators + i)
			e.VMULPS(weight, v, v)
			e.VADDPS(v, sum, sum)
		}
	}
	e.INCQ(index)
	e.CMPQ(index, count)
	e.JL(nextTerm)

	for unit := range e.units(t) {
		var sums []vector
		for i := range t.accumulators {
			sum := e.vector(unit*t.accumulators + i)
			e.replace(4, e.compareFloats(4, unordered, sum, sum), e.splat64(t.wideNaN), sum)
			sums = append(sums, sum)
		}
		t.narrow(e, sums)
		e.VMOVUPS(low(sums[0], t.unitBytes(e.isa)), operand.Mem{Base: dst, Index: done, Scale: 1, Disp: unit * t.unitBytes(e.isa)})
	}
	e.ADDQ(operand.U32(normBlock*t.elementBytes), done)
	e.CMPQ(done, bytes)
	e.JL(nextBlock)
	e.leave()
}
