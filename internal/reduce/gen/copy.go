package main

import (
	"go/types"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// copyStride must match the constant of the same name in package reduce.
const copyStride = 128

type prefetcher func(position operand.Mem, bytes int)

// stream is one buffer of a copy loop. Its prefetch may be nil.
type stream struct {
	name     string
	prefetch prefetcher
}

// copies emits the functions that move a positive multiple of copyStride bytes.
func (e *emitter) copies() {
	read, write := e.prefetchToRead, e.prefetchToWrite
	e.chain("copyLines", false, stream{"dst", write}, stream{"src", read})
	e.chain("streamLines", true, stream{"dst", nil}, stream{"src", read})
	e.chain("takeLines", false, stream{"dst", write}, stream{"src", write})
	e.chain("tradeLines", false, stream{"dst", write}, stream{"slot", write}, stream{"src", read})
	e.chain("streamTradeLines", true, stream{"dst", nil}, stream{"slot", write}, stream{"src", read})
}

// chain emits a function in which each buffer gets what the next one held. With streaming, the first is
// written past the caches, and must start at a cache line.
func (e *emitter) chain(name string, streaming bool, streams ...stream) {
	var parameters []*types.Var
	for _, s := range streams {
		parameters = append(parameters, parameter(s.name, pointerType))
	}
	e.function(name, append(parameters, parameter("bytes", intType))...)
	var at []reg.Register
	for _, s := range streams {
		at = append(at, e.argument(e.Param(s.name)))
	}
	remaining := e.argument(e.Param("bytes"))
	fetch := func(distance, bytes int) {
		for i, s := range streams {
			if s.prefetch != nil {
				s.prefetch(operand.Mem{Base: at[i], Disp: distance}, bytes)
			}
		}
	}
	advance := func(bytes int) {
		for _, position := range at {
			e.ADDQ(operand.I32(bytes), position)
		}
	}

	e.warmUp(remaining, fetch, advance)
	e.Label("next")
	e.lookAhead(remaining, copyStride, fetch)
	vectors := copyStride / e.vectorBytes
	eachVector := func(do func(to, from operand.Mem, v vector)) {
		for i := range (len(at) - 1) * vectors {
			link, offset := i/vectors, i%vectors*e.vectorBytes
			do(operand.Mem{Base: at[link], Disp: offset}, operand.Mem{Base: at[link+1], Disp: offset}, e.vector(i))
		}
	}
	eachVector(func(_, from operand.Mem, v vector) { e.VMOVUPS(from, v) })
	eachVector(func(to, _ operand.Mem, v vector) {
		if streaming && to.Base == at[0] {
			e.VMOVNTPS(v, to)
		} else {
			e.VMOVUPS(v, to)
		}
	})
	advance(copyStride)
	e.SUBQ(operand.U32(copyStride), remaining)
	e.JGT(operand.LabelRef("next"))

	if streaming {
		e.SFENCE()
	}
	e.VZEROUPPER()
	e.RET()
}
