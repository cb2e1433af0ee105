package main

import (
	"fmt"
	"slices"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// reductionEmitter holds the registers of the routine being emitted.
type reductionEmitter struct {
	*emitter
	routine
	offset, remaining, divisor reg.Register
}

// stride is what one iteration of a loop covers: some whole units, or the first bytes of one.
type stride struct{ units, bytesPerUnit int }

func (s stride) bytes() int { return s.units * s.bytesPerUnit }

// reduction emits a function that reduces bytes start to end of every buffer.
func (e *emitter) reduction(r routine) {
	e.function(r.name(), parameter("dsts", pointersType), parameter("srcs", pointersType),
		parameter("start", intType), parameter("end", intType), parameter("divisor", intType))
	g := reductionEmitter{emitter: e, routine: r, offset: e.argument(e.Param("start")), remaining: e.argument(e.Param("end"))}
	e.SUBQ(g.offset, g.remaining)
	lists := newBufferLists(e, g.offset)
	if r.divides() {
		g.divisor = e.argument(e.Param("divisor"))
	}
	if r.op == "Sum" && r.layout.elementBytes > 1 {
		general := e.newLabel("general")
		g.loops(lists.asPair(general))
		e.place(general)
	}
	g.loops(lists)
}

// loops emits a series of loops with ever shorter strides, and returns. An iteration reads all the sources
// before it writes any destination, and no byte is visited twice, so a destination may be a source.
func (g *reductionEmitter) loops(b buffers) {
	strides := g.strides()
	tail, finished := g.newLabel("tail"), g.newLabel("finished")
	g.CMPQ(g.remaining, operand.U32(strides[1].bytes()))
	g.JLT(tail)
	g.loop(b, strides[0], finished)
	g.loop(b, strides[1], finished)
	g.place(tail)
	for _, s := range strides[2:] {
		g.loop(b, s, finished)
	}
	g.place(finished)
	g.VZEROUPPER()
	g.RET()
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

func (g *reductionEmitter) loop(b buffers, s stride, finished operand.LabelRef) {
	step := operand.U32(s.bytes())
	next, tooShort := g.newLabel(fmt.Sprintf("next%dBytes", s.bytes())), g.newLabel("tooShort")
	g.CMPQ(g.remaining, step)
	g.JLT(tooShort)
	prefetch := g.op == "Sum" && s.units > 1
	fetch := func(distance, bytes int) {
		// Destinations come first, so that a source that is also one is fetched once.
		b.eachDestination(func(destination operand.Mem) { g.prefetchToWrite(destination.Offset(distance), bytes) })
		g.prefetchToRead(b.firstSource().Offset(distance), bytes)
		b.eachLaterSource(func(source operand.Mem) { g.prefetchToRead(source.Offset(distance), bytes) })
	}
	if prefetch {
		g.warmUp(g.remaining, fetch, func(bytes int) { g.ADDQ(operand.I32(bytes), g.offset) })
	}
	g.place(next)
	if prefetch {
		g.lookAhead(g.remaining, s.bytes(), fetch)
	}

	acc := make([]vector, s.units*g.layout.accumulators)
	for i := range acc {
		acc[i] = g.vector(i)
	}
	units := slices.Collect(slices.Chunk(acc, g.layout.accumulators))
	g.accumulate(b, units, s.bytesPerUnit)
	if g.divides() {
		g.divide(acc)
	}
	if g.layout.wideNaN != 0 {
		g.canonicalizeNaNs(acc)
	}
	for _, unit := range units {
		g.layout.narrow(g.emitter, unit)
	}
	b.eachDestination(func(destination operand.Mem) {
		for i, unit := range units {
			g.storeBytes(unit[0], destination.Offset(i*s.bytesPerUnit), s.bytesPerUnit)
		}
	})

	g.SUBQ(step, g.remaining)
	g.JEQ(finished)
	g.ADDQ(step, g.offset)
	g.CMPQ(g.remaining, step)
	g.JGE(next)
	g.place(tooShort)
}

func (g *reductionEmitter) accumulate(b buffers, units [][]vector, bytesPerUnit int) {
	first := b.firstSource()
	for i, acc := range units {
		for j, x := range g.loadUnit(first.Offset(i*bytesPerUnit), bytesPerUnit, acc) {
			g.inRegister(x, acc[j])
		}
	}
	operands := []vector{g.vector(firstOperand), g.vector(firstOperand + 1)}
	b.eachLaterSource(func(source operand.Mem) {
		for i, acc := range units {
			for j, x := range g.loadUnit(source.Offset(i*bytesPerUnit), bytesPerUnit, operands) {
				g.combine(g.emitter, x, acc[j])
			}
		}
	})
}

// divide converts the divisor each time, which the divisions hide and which spares plain sums the work.
func (g *reductionEmitter) divide(accumulators []vector) {
	divided := g.newLabel("divided")
	g.CMPQ(g.divisor, operand.U8(1))
	g.JLE(divided)

	convert, broadcast, divide := g.VCVTSI2SSQ, g.VBROADCASTSS, g.VDIVPS
	if g.layout.floatBytes == 8 {
		convert, broadcast, divide = g.VCVTSI2SDQ, g.VBROADCASTSD, g.VDIVPD
	}
	all := g.scratch(0)
	first := all.AsX()
	g.xor(first, first, first)
	convert(g.divisor, first, first)
	broadcast(first, all)
	for _, acc := range accumulators {
		divide(all, acc, acc)
	}
	g.place(divided)
}

// canonicalizeNaNs first looks whether there are any when it has many AVX2 registers to treat: one
// comparison covers two of them, and blends without opmasks are dear.
func (g *reductionEmitter) canonicalizeNaNs(accumulators []vector) {
	lane := g.layout.floatBytes
	if g.isa == avx2 && len(accumulators) > 2 {
		canonical, found := g.newLabel("canonical"), g.scratch(0)
		g.xor(found, found, found)
		for two := range slices.Chunk(accumulators, 2) {
			g.or(g.compareFloats(lane, unordered, two[0], two[1]), found, found)
		}
		g.VTESTPS(found, found)
		g.JEQ(canonical)
		defer g.place(canonical)
	}
	for _, acc := range accumulators {
		g.replace(lane, g.compareFloats(lane, unordered, acc, acc), g.splat64(g.layout.wideNaN), acc)
	}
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
