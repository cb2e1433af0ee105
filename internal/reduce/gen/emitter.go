package main

import (
	"fmt"
	"go/token"
	"go/types"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/gotypes"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// isa is an instruction set. Nearly all code is common to the two and differs only in register width.
type isa struct {
	name        string
	vectorBytes int
}

var (
	avx2   = isa{"AVX2", 32}   // with F16C
	avx512 = isa{"AVX512", 64} // F, BW, DQ and VL
)

type vector = reg.VecPhysical

// Vector registers are assigned by hand, because avo's allocator would hand AVX2 code the upper sixteen.
// Accumulators count up from register 0.
const (
	maxAccumulators = 8
	firstOperand    = 8  // two, for a widened source
	firstScratch    = 10 // four, free for any one step to overwrite
	maskRegister    = 14 // AVX2's stand-in for an opmask
)

// emitter builds one assembly file.
type emitter struct {
	*build.Context
	isa
	declarations []string
	labels       int // in the current function
	constants    map[string]operand.Mem
}

func newEmitter(set isa) *emitter {
	return &emitter{Context: build.NewContext(), isa: set, constants: map[string]operand.Mem{}}
}

var (
	intType      = types.Typ[types.Int]
	pointerType  = types.Typ[types.UnsafePointer]
	pointersType = types.NewSlice(pointerType)
)

func parameter(name string, typ types.Type) *types.Var {
	return types.NewParam(token.NoPos, nil, name, typ)
}

// function begins a function, whose name gets the instruction set's as a suffix.
func (e *emitter) function(name string, parameters ...*types.Var) {
	signature := gotypes.NewSignature(nil, types.NewSignatureType(nil, nil, nil, types.NewTuple(parameters...), nil, false))
	e.labels = 0
	e.Function(name + e.name)
	e.Attributes(attr.NOSPLIT)
	e.Signature(signature)
	e.declarations = append(e.declarations, "func "+name+e.name+signature.String())
}

// newLabel returns a label that is unique in the current function.
func (e *emitter) newLabel(purpose string) operand.LabelRef {
	e.labels++
	return operand.LabelRef(fmt.Sprintf("%s_%d", purpose, e.labels))
}

func (e *emitter) place(label operand.LabelRef) { e.Label(string(label)) }

// argument loads a word-sized argument.
func (e *emitter) argument(component gotypes.Component) reg.GPVirtual {
	r := e.GP64()
	e.MOVQ(e.address(component), r)
	return r
}

func (e *emitter) address(component gotypes.Component) operand.Mem {
	resolved, err := component.Resolve()
	if err != nil {
		panic(err)
	}
	return resolved.Addr
}

// vector returns register number i at full width.
func (e *emitter) vector(i int) vector {
	spec := reg.S256
	if e.isa == avx512 {
		spec = reg.S512
	}
	return reg.Vector.Lookup(reg.Index(i), spec).(vector)
}

func (e *emitter) scratch(i int) vector { return e.vector(firstScratch + i) }

// low returns the narrowest view of v that holds the given number of bytes.
func low(v vector, bytes int) reg.Register {
	switch {
	case bytes <= 16:
		return v.AsX()
	case bytes <= 32:
		return v.AsY()
	default:
		return v.AsZ()
	}
}

// splat64 returns a constant vector in memory. As memory operands, constants cost short calls no set-up.
func (e *emitter) splat64(lane uint64) operand.Mem {
	name := fmt.Sprintf("splat_%016x", lane)
	if _, defined := e.constants[name]; !defined {
		e.constants[name] = e.StaticGlobal(name)
		e.DataAttributes(attr.RODATA | attr.NOPTR)
		for range e.vectorBytes / 8 {
			e.AppendDatum(operand.U64(lane))
		}
	}
	return e.constants[name]
}

func (e *emitter) splat32(lane uint32) operand.Mem { return e.splat64(uint64(lane) * (1<<32 + 1)) }
func (e *emitter) splat16(lane uint16) operand.Mem { return e.splat32(uint32(lane) * (1<<16 + 1)) }

// inRegister returns x if it is a register, and otherwise loads it into spare.
func (e *emitter) inRegister(x operand.Op, spare vector) operand.Op {
	if operand.IsRegister(x) {
		return x
	}
	e.VMOVUPS(x, spare)
	return spare
}

// Predicates of VCMPPS and VCMPPD.
const (
	equal     = operand.U8(0)
	unordered = operand.U8(3)
)

// compareFloats returns a mask for replace, valid until the next comparison.
func (e *emitter) compareFloats(laneBytes int, predicate operand.U8, a, b operand.Op) operand.Op {
	var mask operand.Op = e.vector(maskRegister)
	if e.isa == avx512 {
		mask = reg.K1
	}
	if laneBytes == 8 {
		e.VCMPPD(predicate, a, b, mask)
	} else {
		e.VCMPPS(predicate, a, b, mask)
	}
	return mask
}

// replace copies src to dst in the lanes that mask selects.
func (e *emitter) replace(laneBytes int, mask, src operand.Op, dst vector) {
	switch {
	case e.isa == avx2:
		e.VBLENDVPS(mask, src, dst, dst) // a 64-bit lane's mask selects both its halves
	case laneBytes == 8:
		e.VBLENDMPD(src, dst, mask, dst)
	default:
		e.VBLENDMPS(src, dst, mask, dst)
	}
}

// Bitwise operations use the float spellings, which are the same at every width.
func (e *emitter) and(x, y, dst operand.Op) { e.VANDPS(x, y, dst) }
func (e *emitter) or(x, y, dst operand.Op)  { e.VORPS(x, y, dst) }
func (e *emitter) xor(x, y, dst operand.Op) { e.VXORPS(x, y, dst) }
