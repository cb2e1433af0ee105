package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// reductionEmitter holds the registers of the routine being emitted.
type reductionEmitter struct {
	*emitter
	routine
	dsts, dstCount, srcs, srcCount reg.Register
	offset, remaining, divisor     reg.Register
}

// stride is what one iteration of a loop covers: some whole units, or the first bytes of one.
type stride struct{ units, bytesPerUnit int }

func (s stride) bytes() int { return s.units * s.bytesPerUnit }

// reduction emits a function that reduces bytes start to end of every buffer. It is a series of loops with
// ever shorter strides. An iteration reads all the sources before it writes any destination, and no byte is
// visited twice, so a destination may be a source.
func (e *emitter) reduction(r routine) {
	e.function(r.name(), parameter("dsts", pointersType), parameter("srcs", pointersType),
		parameter("start", intType), parameter("end", intType), parameter("divisor", intType))
	g := reductionEmitter{
		emitter: e, routine: r,
		dsts: e.argument(e.Param("dsts").Base()), dstCount: e.argument(e.Param("dsts").Len()),
		srcs: e.argument(e.Param("srcs").Base()), srcCount: e.argument(e.Param("srcs").Len()),
		offset: e.argument(e.Param("start")), remaining: e.argument(e.Param("end")),
	}
	e.SUBQ(g.offset, g.remaining)
	if r.divides() {
		g.broadcastDivisor()
	}
	for _, s := range g.strides() {
		g.loop(s)
	}
	e.VZEROUPPER()
	e.RET()
}

// strides stops at whole units for AVX-512, whose callers leave the last bytes to AVX2.
func (g *reductionEmitter) strides() []stride {
	accumulators := maxAccumulators / 2
	if g.op == "Sum" && g.isa == avx2 && g.layout.elementBytes > 1 {
		accumulators = maxAccumulators
	}
	unit, element := g.layout.unitBytes(g.isa), g.layout.elementBytes
	strides := []stride{{accumulators / g.layout.accumulators, unit}, {1, unit}}
	if g.isa == avx512 {
		return strides
	}
	if element < 8 && unit > 8 {
		strides = append(strides, stride{1, 8})
	}
	return append(strides, stride{1, element})
}

func (g *reductionEmitter) broadcastDivisor() {
	g.divisor = g.argument(g.Param("divisor"))
	all := g.vector(divisorRegister)
	first := all.AsX()
	g.xor(first, first, first)
	if g.layout.floatBytes == 8 {
		g.VCVTSI2SDQ(g.divisor, first, first)
		g.VBROADCASTSD(first, all)
	} else {
		g.VCVTSI2SSQ(g.divisor, first, first)
		g.VBROADCASTSS(first, all)
	}
}

// label names a place in the loop of stride s.
func (s stride) label(place string) string { return fmt.Sprintf("%s_%d", place, s.bytes()) }

func (g *reductionEmitter) loop(s stride) {
	step := operand.U32(s.bytes())
	g.CMPQ(g.remaining, step)
	g.JLT(operand.LabelRef(s.label("done")))
	g.Label(s.label("next"))

	g.loadFirstSource(s)
	g.combineOtherSources(s)
	if g.divides() {
		g.divide(s)
	}
	for unit := range s.units {
		g.layout.narrow(g.emitter, g.accumulatorsOf(unit))
	}
	g.storeToDestinations(s)

	g.ADDQ(step, g.offset)
	g.SUBQ(step, g.remaining)
	g.CMPQ(g.remaining, step)
	g.JGE(operand.LabelRef(s.label("next")))
	g.Label(s.label("done"))
}

func (g *reductionEmitter) accumulatorsOf(unit int) []vector {
	registers := make([]vector, g.layout.accumulators)
	for i := range registers {
		registers[i] = g.vector(unit*len(registers) + i)
	}
	return registers
}

// position returns the current place in the buffer whose address is stored at entry.
func (g *reductionEmitter) position(entry operand.Mem) operand.Mem {
	pointer := g.GP64()
	g.MOVQ(entry, pointer)
	g.ADDQ(g.offset, pointer)
	return operand.Mem{Base: pointer}
}

func (g *reductionEmitter) loadFirstSource(s stride) {
	source := g.position(operand.Mem{Base: g.srcs})
	for unit := range s.units {
		acc := g.accumulatorsOf(unit)
		for i, x := range g.loadUnit(source.Offset(unit*s.bytesPerUnit), s.bytesPerUnit, acc) {
			if operand.IsMem(x) {
				g.VMOVUPS(x, acc[i])
			}
		}
	}
}

func (g *reductionEmitter) combineOtherSources(s stride) {
	index := g.GP64()
	g.MOVQ(operand.U32(1), index)
	g.CMPQ(index, g.srcCount)
	g.JGE(operand.LabelRef(s.label("combined")))

	g.Label(s.label("combine"))
	source := g.position(operand.Mem{Base: g.srcs, Index: index, Scale: 8})
	operands := []vector{g.vector(firstOperand), g.vector(firstOperand + 1)}
	for unit := range s.units {
		acc := g.accumulatorsOf(unit)
		for i, x := range g.loadUnit(source.Offset(unit*s.bytesPerUnit), s.bytesPerUnit, operands) {
			g.combine(g.emitter, x, acc[i])
		}
	}
	g.INCQ(index)
	g.CMPQ(index, g.srcCount)
	g.JLT(operand.LabelRef(s.label("combine")))
	g.Label(s.label("combined"))
}

func (g *reductionEmitter) divide(s stride) {
	g.CMPQ(g.divisor, operand.U8(1))
	g.JLE(operand.LabelRef(s.label("divided")))
	for unit := range s.units {
		for _, acc := range g.accumulatorsOf(unit) {
			map[int]instruction{4: g.VDIVPS, 8: g.VDIVPD}[g.layout.floatBytes](g.vector(divisorRegister), acc, acc)
		}
	}
	g.Label(s.label("divided"))
}

func (g *reductionEmitter) storeToDestinations(s stride) {
	index := g.GP64()
	g.XORL(index.As32(), index.As32())
	g.Label(s.label("store"))
	destination := g.position(operand.Mem{Base: g.dsts, Index: index, Scale: 8})
	for unit := range s.units {
		g.storeBytes(g.accumulatorsOf(unit)[0], destination.Offset(unit*s.bytesPerUnit), s.bytesPerUnit)
	}
	g.INCQ(index)
	g.CMPQ(index, g.dstCount)
	g.JLT(operand.LabelRef(s.label("store")))
}

// loadUnit reads no more than the given bytes. It pads a partial unit with zeros, which no op is slow on.
func (g *reductionEmitter) loadUnit(source operand.Mem, bytes int, dst []vector) []operand.Op {
	unitBytes := g.layout.unitBytes(g.isa)
	if bytes == unitBytes {
		return g.layout.widen(g.emitter, source, dst)
	}
	holder := dst[g.layout.accumulators-1]
	part := holder.AsX()
	switch bytes {
	case 8:
		g.VMOVQ(source, part)
	case 4:
		g.VMOVD(source, part)
	case 2:
		g.xor(part, part, part)
		g.VPINSRW(operand.U8(0), source, part, part)
	case 1:
		g.xor(part, part, part)
		g.VPINSRB(operand.U8(0), source, part, part)
	}
	return g.layout.widen(g.emitter, low(holder, unitBytes), dst)
}

func (e *emitter) storeBytes(v vector, destination operand.Mem, bytes int) {
	switch bytes {
	case 8:
		e.VMOVQ(v.AsX(), destination)
	case 4:
		e.VMOVD(v.AsX(), destination)
	case 2:
		e.VPEXTRW(operand.U8(0), v.AsX(), destination)
	case 1:
		e.VPEXTRB(operand.U8(0), v.AsX(), destination)
	default:
		e.VMOVUPS(low(v, bytes), destination)
	}
}
