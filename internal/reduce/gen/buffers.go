package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// buffers emits the walk over a reduction's sources and destinations. Addresses include the current offset.
type buffers interface {
	firstSource() operand.Mem
	eachLaterSource(body func(source operand.Mem))
	eachDestination(body func(destination operand.Mem))
}

// bufferLists serves any number of buffers by looping over the slices of pointers.
type bufferLists struct {
	*emitter
	dsts, dstCount, srcs, srcCount, offset reg.Register
}

func newBufferLists(e *emitter, offset reg.Register) bufferLists {
	return bufferLists{
		emitter: e, offset: offset,
		dsts: e.argument(e.Param("dsts").Base()), dstCount: e.argument(e.Param("dsts").Len()),
		srcs: e.argument(e.Param("srcs").Base()), srcCount: e.argument(e.Param("srcs").Len()),
	}
}

func (l bufferLists) pointer(entry operand.Mem) reg.Register {
	pointer := l.GP64()
	l.MOVQ(entry, pointer)
	return pointer
}

func (l bufferLists) position(entry operand.Mem) operand.Mem {
	pointer := l.pointer(entry)
	l.ADDQ(l.offset, pointer)
	return operand.Mem{Base: pointer}
}

func (l bufferLists) firstSource() operand.Mem { return l.position(operand.Mem{Base: l.srcs}) }

func (l bufferLists) eachLaterSource(body func(operand.Mem)) {
	combined := l.newLabel("combined")
	l.CMPQ(l.srcCount, operand.U8(1))
	l.JEQ(combined)
	l.eachFrom(1, l.srcs, l.srcCount, l.newLabel("combine"), body)
	l.place(combined)
}

func (l bufferLists) eachDestination(body func(operand.Mem)) {
	l.eachFrom(0, l.dsts, l.dstCount, l.newLabel("store"), body)
}

// eachFrom runs body at least once.
func (l bufferLists) eachFrom(first uint32, list, count reg.Register, again operand.LabelRef, body func(operand.Mem)) {
	index := l.GP64()
	l.MOVQ(operand.U32(first), index)
	l.place(again)
	body(l.position(operand.Mem{Base: list, Index: index, Scale: 8}))
	l.INCQ(index)
	l.CMPQ(index, count)
	l.JLT(again)
}

// bufferPair serves two sources and one or two destinations, with every pointer in a register.
type bufferPair struct {
	*emitter
	dsts, srcs [2]reg.Register // a lone destination appears twice
	offset     reg.Register
}

// asPair emits a jump to otherwise for lists that a bufferPair cannot serve.
func (l bufferLists) asPair(otherwise operand.LabelRef) bufferPair {
	l.CMPQ(l.srcCount, operand.U8(2))
	l.JNE(otherwise)
	l.CMPQ(l.dstCount, operand.U8(2))
	l.JGT(otherwise)
	lastDestination := operand.Mem{Base: l.dsts, Index: l.dstCount, Scale: 8, Disp: -8}
	return bufferPair{
		emitter: l.emitter, offset: l.offset,
		srcs: [2]reg.Register{l.pointer(operand.Mem{Base: l.srcs}), l.pointer(operand.Mem{Base: l.srcs, Disp: 8})},
		dsts: [2]reg.Register{l.pointer(operand.Mem{Base: l.dsts}), l.pointer(lastDestination)},
	}
}

func (p bufferPair) position(buffer reg.Register) operand.Mem {
	return operand.Mem{Base: buffer, Index: p.offset, Scale: 1}
}

func (p bufferPair) firstSource() operand.Mem { return p.position(p.srcs[0]) }

func (p bufferPair) eachLaterSource(body func(operand.Mem)) { body(p.position(p.srcs[1])) }

func (p bufferPair) eachDestination(body func(operand.Mem)) {
	stored := p.newLabel("stored")
	body(p.position(p.dsts[0]))
	p.CMPQ(p.dsts[0], p.dsts[1])
	p.JEQ(stored)
	body(p.position(p.dsts[1]))
	p.place(stored)
}
