package main

import (
	"fmt"
	"go/token"
	"go/types"
	"math"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/gotypes"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	blockLength = 32
	lanes       = 8
	// prefetchBytes reaches into the next page, which the hardware's own prefetcher does not.
	prefetchBytes = 2048
	cacheLine     = 64
)

type vector = reg.VecPhysical

// Vector registers are assigned by hand, because avo's allocator would hand AVX2 code the upper sixteen.
var (
	// values holds the block as float32 between reading and writing.
	values     = [blockLength / lanes]vector{reg.Y0, reg.Y1, reg.Y2, reg.Y3}
	magnitudes = [blockLength / lanes]vector{reg.Y4, reg.Y5, reg.Y6, reg.Y7}

	scale, spoiled, signs  = reg.Y8, reg.Y9, reg.Y10
	nextScale, nextSpoiled = reg.Y13, reg.Y14
	first, second          = reg.Y11, reg.Y12 // free for any one step to overwrite
)

type emitter struct {
	*build.Context
	constants map[string]operand.Mem
}

func newEmitter() *emitter { return &emitter{build.NewContext(), map[string]operand.Mem{}} }

// place is the current block of a routine's source or destination.
type place struct{ data, tops, scales operand.Mem }

// routine emits a loop that reads each block into values, and then finishes it.
func (e *emitter) routine(name string, to, from layout, finish func(*emitter, place)) {
	var arguments []*types.Var
	for _, name := range []string{"dst", "src", "tops", "scales"} {
		arguments = append(arguments, types.NewParam(token.NoPos, nil, name, types.Typ[types.UnsafePointer]))
	}
	arguments = append(arguments, types.NewParam(token.NoPos, nil, "blocks", types.Typ[types.Int]))
	e.Function(name)
	e.Attributes(attr.NOSPLIT)
	e.Signature(gotypes.NewSignature(nil, types.NewSignatureType(nil, nil, nil, types.NewTuple(arguments...), nil, false)))
	dst, src, blocks := e.open("dst", to), e.open("src", from), e.argument("blocks")

	if to.packed() {
		e.measureAhead(dst, src, to, from, blocks)
	} else {
		e.Label("next")
	}
	from.read(e, src)
	finish(e, dst)
	e.advance(src, from)
	e.advance(dst, to)
	e.DECQ(blocks)
	e.JNZ(operand.LabelRef("next"))
	e.VZEROUPPER()
	e.RET()
}

// measureAhead opens the loop of an encoder. It finds each scale a block early, since the long wait for a
// reciprocal would otherwise leave the processor with nothing to do.
func (e *emitter) measureAhead(dst, src place, to, from layout, blocks reg.GPVirtual) {
	from.read(e, src)
	e.writeScale(dst.scales, to.factor)
	e.Label("next")
	e.VMOVDQA(nextScale, scale)
	e.VMOVDQA(nextSpoiled, spoiled)
	e.CMPQ(blocks, operand.U8(1))
	e.JEQ(operand.LabelRef("measured"))
	from.read(e, place{data: src.data.Offset(from.dataBytes)})
	e.writeScale(dst.scales.Offset(2), to.factor)
	e.Label("measured")
}

func (e *emitter) argument(name string) reg.GPVirtual {
	resolved, err := e.Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	r := e.GP64()
	e.MOVQ(resolved.Addr, r)
	return r
}

func (e *emitter) open(name string, l layout) (p place) {
	if p.data.Base = e.argument(name); l.packed() {
		p.scales.Base = e.argument("scales")
	}
	if l.topBytes > 0 {
		p.tops.Base = e.argument("tops")
	}
	return p
}

func (e *emitter) advance(p place, l layout) {
	for line := 0; line < l.dataBytes; line += cacheLine {
		e.PREFETCHT0(p.data.Offset(prefetchBytes + line))
	}
	e.ADDQ(operand.U32(l.dataBytes), p.data.Base)
	if l.packed() {
		e.ADDQ(operand.U32(2), p.scales.Base)
	}
	if l.topBytes > 0 {
		e.ADDQ(operand.U32(l.topBytes), p.tops.Base)
	}
}

// constant returns a vector in memory.
func (e *emitter) constant(name string, lane func(i int) uint32) operand.Mem {
	if _, defined := e.constants[name]; !defined {
		e.constants[name] = e.StaticGlobal(name)
		e.DataAttributes(attr.RODATA | attr.NOPTR)
		for i := range lanes {
			e.AppendDatum(operand.U32(lane(i)))
		}
	}
	return e.constants[name]
}

func (e *emitter) bits(lane uint32) operand.Mem {
	return e.constant(fmt.Sprintf("splat_%08x", lane), func(int) uint32 { return lane })
}

func (e *emitter) float(lane float32) operand.Mem { return e.bits(math.Float32bits(lane)) }
