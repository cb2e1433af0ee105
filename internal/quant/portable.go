package quant

import (
	"encoding/binary"
	"math"
	"unsafe"

	"github.com/shoal/shoal/internal/reduce"
)

// These routines define the bits. A conversion to float32 around a product keeps the compiler from fusing it.

type block = [BlockLength]float32

const (
	signBit  = 1 << 31
	infinity = 0xff << 23
)

var portable = routines{
	convert: func(to, from run, blocks int) {
		var values block
		for i := range blocks {
			from.from(i).read(&values)
			to.from(i).write(&values)
		}
	},
	add: func(to, from run, blocks int) {
		var values block
		for i := range blocks {
			from.from(i).read(&values)
			sum := (*block)(to.from(i).data)
			for j, x := range &values {
				sum[j] += x
			}
		}
	},
}

// codeValues holds what each byte stands for, as FP8 and as an integer.
var codeValues = func() (values [2][256]float32) {
	var codes [256]uint8
	for code := range codes {
		codes[code], values[Int8][code] = uint8(code), float32(int8(code))
	}
	reduce.Widen(reduce.Float8E4M3, values[FP8][:], unsafe.Pointer(&codes))
	return values
}()

func (r run) read(values *block) {
	switch r.layout {
	case asFloat32:
		*values = *(*block)(r.data)
	case asFloat16:
		reduce.Widen(reduce.Float16, values[:], r.data)
	case asBFloat16:
		reduce.Widen(reduce.BFloat16, values[:], r.data)
	default:
		scale := math.Float32frombits(uint32(binary.LittleEndian.Uint16((*[scaleBytes]byte)(r.scales)[:])) << 16)
		meanings := &codeValues[min(r.layout.format(), Int8)]
		for i, code := range r.codes() {
			values[i] = meanings[code] * scale
		}
	}
}

func (r run) write(values *block) {
	switch r.layout {
	case asFloat32:
		for i, x := range values {
			bits := math.Float32bits(x)
			if bits&^signBit > infinity {
				bits = math.MaxInt32
			}
			(*[BlockLength]uint32)(r.data)[i] = bits
		}
	case asFloat16:
		reduce.Narrow(reduce.Float16, r.data, values[:])
	case asBFloat16:
		reduce.Narrow(reduce.BFloat16, r.data, values[:])
	default:
		var codes [BlockLength]uint8
		scale := encode(r.layout.format(), &codes, values)
		r.setCodes(&codes)
		binary.LittleEndian.PutUint16((*[scaleBytes]byte)(r.scales)[:], scale)
	}
}

// codes returns a block's codes, each widened to a byte.
func (r run) codes() (codes [BlockLength]uint8) {
	spare := 8 - formats[r.layout.format()].bits
	if spare == 0 {
		return *(*[BlockLength]uint8)(r.data)
	}
	for i := range codes {
		code := (*[nibbleBytes]uint8)(r.data)[i%nibbleBytes] >> (i / nibbleBytes * 4) & 15
		if r.layout == asInt6 {
			code |= (*[topBytes]uint8)(r.tops)[i%topBytes] >> (i / topBytes * 2) << 4
		}
		codes[i] = uint8(int8(code<<spare) >> spare)
	}
	return codes
}

func (r run) setCodes(codes *[BlockLength]uint8) {
	if r.layout.dataBytes() == BlockLength {
		*(*[BlockLength]uint8)(r.data) = *codes
		return
	}
	var nibbles [nibbleBytes]uint8
	var tops [topBytes]uint8
	for i, code := range codes {
		nibbles[i%nibbleBytes] |= code & 15 << (i / nibbleBytes * 4)
		tops[i%topBytes] |= code >> 4 & 3 << (i / topBytes * 2)
	}
	if *(*[nibbleBytes]uint8)(r.data) = nibbles; r.layout == asInt6 {
		*(*[topBytes]uint8)(r.tops) = tops
	}
}

func encode(f Format, codes *[BlockLength]uint8, values *block) (scale uint16) {
	var largest uint32 // as bits, among which NaN is largest
	for _, x := range values {
		largest = max(largest, math.Float32bits(x)&^signBit)
	}
	if largest >= infinity {
		clear(codes[:])
		return spoiledScale
	}
	scale = max(leastScale, uint16(math.Float32bits(math.Float32frombits(largest)*formats[f].factor)>>16))
	reciprocal := 1 / math.Float32frombits(uint32(scale)<<16)
	for i, x := range values {
		if scaled := float32(x * reciprocal); f == FP8 {
			codes[i] = narrowE4M3(scaled)
		} else {
			codes[i] = uint8(math.Float32bits(scaled + 0x1.8p23)) // leaves the nearest integer in the low bits
		}
	}
	return scale
}

// narrowE4M3 rounds to nearest even by adding a power of two whose last place is the result's. What is too large
// becomes NaN, as the format says; package reduce saturates instead.
func narrowE4M3(x float32) uint8 {
	const dropped, leastNormal, tooLarge = 20, (127 - 6) << 23, 0x43f00000 // 480
	bits := math.Float32bits(x)
	magnitude := min(bits&^signBit, tooLarge)
	exponent := max(magnitude&infinity, leastNormal)
	large := exponent + dropped<<23
	significand := math.Float32bits(math.Float32frombits(magnitude)+math.Float32frombits(large)) - large
	return uint8((exponent-leastNormal)>>dropped + significand | bits>>31<<7)
}
