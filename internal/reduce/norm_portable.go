package reduce

import (
	"math"
	"unsafe"
)

// normBlock is the elements that row routines take at a time.
const normBlock = 64

// rowRoutines are the passes over a row of one type. Each takes a count of elements that is a positive multiple of normBlock.
type rowRoutines struct {
	// squares writes a float32 for each block, and peak the bits of the largest magnitude.
	squares, peak func(dst, src unsafe.Pointer, count int)
	normalise     func(dst, src, weights unsafe.Pointer, count int, offset, factor float32)
	quantise      func(dst, src unsafe.Pointer, count int, reciprocal float32)
}

// portableRows is by the type of the rows, and then by whether their 8-bit floats are FNUZ.
var portableRows = func() (table [NumTypes][2]rowRoutines) {
	for _, t := range []Type{Float32, Float16, BFloat16} {
		for i, out := range []Type{Float8E4M3, Float8E4M3FNUZ} {
			p := portableRow{t, out}
			table[t][i] = rowRoutines{p.squares, p.peak, p.normalise, p.quantise}
		}
	}
	return table
}()

func portableRowRoutines(t, out Type) rowRoutines {
	if out.IsFNUZ() {
		return portableRows[t][1]
	}
	return portableRows[t][0]
}

// portableRow converts every product to float32, which keeps the compiler from fusing it with a sum.
type portableRow struct{ typ, out Type }

func (p portableRow) load(block *[normBlock]float32, src unsafe.Pointer, first int) {
	loadFloats(p.typ, block[:], src, first)
}

func (p portableRow) squares(dst, src unsafe.Pointer, count int) {
	var block [normBlock]float32
	for first := 0; first < count; first += normBlock {
		p.load(&block, src, first)
		for i, x := range &block {
			block[i] = float32(x * x)
		}
		elements[float32](dst, first/normBlock, 1)[0] = addPairwise(block[:])
	}
}

func (p portableRow) peak(dst, src unsafe.Pointer, count int) {
	var block [normBlock]float32
	var largest uint32
	for first := 0; first < count; first += normBlock {
		p.load(&block, src, first)
		for _, x := range &block {
			largest = max(largest, math.Float32bits(x)&^signBit32)
		}
	}
	*(*uint32)(dst) = largest
}

func (p portableRow) normalise(dst, src, weights unsafe.Pointer, count int, offset, factor float32) {
	var block, gains [normBlock]float32
	for first := 0; first < count; first += normBlock {
		p.load(&block, src, first)
		p.load(&gains, weights, first)
		for i, x := range &block {
			if block[i] = float32(x*(gains[i]+offset)) * factor; isNaN(block[i]) {
				block[i] = math.Float32frombits(math.MaxInt32)
			}
		}
		if to := unsafe.Add(dst, first*p.typ.Size()); p.typ == Float32 {
			copyPortable(to, unsafe.Pointer(&block), 4*normBlock)
		} else {
			narrow(p.typ, to, block[:])
		}
	}
}

func (p portableRow) quantise(dst, src unsafe.Pointer, count int, reciprocal float32) {
	var block [normBlock]float32
	for first := 0; first < count; first += normBlock {
		p.load(&block, src, first)
		for i, x := range &block {
			block[i] = float32(x * reciprocal)
		}
		narrow(p.out, unsafe.Add(dst, first), block[:])
	}
}
