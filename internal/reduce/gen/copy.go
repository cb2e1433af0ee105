package main

import "github.com/mmcloughlin/avo/operand"

// copyStride must match the constant of the same name in package reduce.
const copyStride = 128

// copyLines emits a function that copies a positive multiple of copyStride bytes to the start of a cache line.
func (e *emitter) copyLines(name string, streaming bool) {
	e.function(name, parameter("dst", pointerType), parameter("src", pointerType), parameter("bytes", intType))
	dst, src, remaining := e.argument(e.Param("dst")), e.argument(e.Param("src")), e.argument(e.Param("bytes"))

	e.Label("next")
	e.lookAhead(remaining, copyStride, func() {
		e.prefetchToRead(operand.Mem{Base: src}, copyStride)
		if !streaming {
			e.prefetchToWrite(operand.Mem{Base: dst}, copyStride)
		}
	})
	vectors := copyStride / e.vectorBytes
	for i := range vectors {
		e.VMOVUPS(operand.Mem{Base: src, Disp: i * e.vectorBytes}, e.vector(i))
	}
	for i := range vectors {
		if target := (operand.Mem{Base: dst, Disp: i * e.vectorBytes}); streaming {
			e.VMOVNTPS(e.vector(i), target)
		} else {
			e.VMOVUPS(e.vector(i), target)
		}
	}
	e.ADDQ(operand.U32(copyStride), src)
	e.ADDQ(operand.U32(copyStride), dst)
	e.SUBQ(operand.U32(copyStride), remaining)
	e.JGT(operand.LabelRef("next"))

	if streaming {
		e.SFENCE()
	}
	e.VZEROUPPER()
	e.RET()
}
