package main

import (
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	cacheLine = 64
	// prefetchDistance covers the latency of memory, and of the page walk at which the hardware's prefetcher stops.
	prefetchDistance = 1024
)

// prefetches emits the prefetches of the given bytes, at some distance from a loop's position.
type prefetches func(distance, bytes int)

// warmUp emits a loop that prefetches what lookAhead will skip. advance moves the position.
func (e *emitter) warmUp(remaining reg.Register, emit prefetches, advance func(bytes int)) {
	next, short, left := e.newLabel("warmUp"), e.newLabel("cold"), e.GP64()
	e.CMPQ(remaining, operand.U32(2*prefetchDistance))
	e.JLT(short)
	e.MOVQ(operand.U32(prefetchDistance/cacheLine), left)
	e.place(next)
	emit(0, cacheLine)
	advance(cacheLine)
	e.DECQ(left)
	e.JNE(next)
	advance(-prefetchDistance)
	e.place(short)
}

// lookAhead emits prefetches that run while the buffers go on for long enough: what lies beyond them may be
// another core's to write.
func (e *emitter) lookAhead(remaining reg.Register, strideBytes int, emit prefetches) {
	nearTheEnd := e.newLabel("nearTheEnd")
	e.CMPQ(remaining, operand.U32(prefetchDistance+strideBytes))
	e.JLT(nearTheEnd)
	emit(prefetchDistance, strideBytes)
	e.place(nearTheEnd)
}

func (e *emitter) prefetchToRead(position operand.Mem, bytes int) {
	for line := 0; line < bytes; line += cacheLine {
		e.PREFETCHT0(position.Offset(line))
	}
}

func (e *emitter) prefetchToWrite(position operand.Mem, bytes int) {
	const prefetchW = operand.U32(0x00480d0f) // PREFETCHW 0(AX), which the assembler does not know
	for line := 0; line < bytes; line += cacheLine {
		e.LEAQ(position.Offset(line), reg.RAX)
		e.Instruction(&ir.Instruction{Opcode: "LONG", Operands: []operand.Op{prefetchW}, Inputs: []operand.Op{reg.RAX}})
	}
}
