package main

import (
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	cacheLine = 64
	// prefetchDistance covers the latency of memory, and of the page walk at which the hardware's prefetcher stops.
	prefetchDistance = 2048
)

// lookAhead emits prefetches that run while the buffers go on for long enough: what lies beyond them may be
// another core's to write. They were measured only with AVX-512, so AVX2 has none.
func (e *emitter) lookAhead(remaining reg.Register, strideBytes int, prefetches func()) {
	if e.isa != avx512 {
		return
	}
	nearTheEnd := e.newLabel("nearTheEnd")
	e.CMPQ(remaining, operand.U32(prefetchDistance+strideBytes))
	e.JLT(nearTheEnd)
	prefetches()
	e.place(nearTheEnd)
}

func (e *emitter) prefetchToRead(position operand.Mem, bytes int) {
	for line := 0; line < bytes; line += cacheLine {
		e.PREFETCHT0(position.Offset(prefetchDistance + line))
	}
}

func (e *emitter) prefetchToWrite(position operand.Mem, bytes int) {
	const prefetchW = operand.U32(0x00480d0f) // PREFETCHW 0(AX), which the assembler does not know
	for line := 0; line < bytes; line += cacheLine {
		e.LEAQ(position.Offset(prefetchDistance+line), reg.RAX)
		e.Instruction(&ir.Instruction{Opcode: "LONG", Operands: []operand.Op{prefetchW}, Inputs: []operand.Op{reg.RAX}})
	}
}
