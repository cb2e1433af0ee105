package reduce

import (
	"math"
	"unsafe"
)

// The layout of a float32.
const (
	mantissaBits32 = 23
	bias32         = 127
	signBit32      = 1 << 31
	infinity32     = 0xff << mantissaBits32
)

// smallFloat describes a format with a narrower exponent than float32's.
type smallFloat struct {
	width, mantissaBits, bias uint32
	// ceiling is what larger magnitudes become, as float32 bits: the largest finite value if the format
	// saturates, otherwise the power of two whose encoding is that of infinity.
	ceiling uint32
}

var (
	float16Format = smallFloat{width: 16, mantissaBits: 10, bias: 15, ceiling: math.Float32bits(65536)}
	e4m3Format    = smallFloat{width: 8, mantissaBits: 3, bias: 7, ceiling: math.Float32bits(448)}
	e5m2Format    = smallFloat{width: 8, mantissaBits: 2, bias: 15, ceiling: math.Float32bits(57344)}

	e4m3FNUZFormat = smallFloat{width: 8, mantissaBits: 3, bias: 8, ceiling: math.Float32bits(240)}
	e5m2FNUZFormat = smallFloat{width: 8, mantissaBits: 2, bias: 16, ceiling: math.Float32bits(57344)}
)

const fnuzNaN = 0x80

var e4m3FNUZValues, e5m2FNUZValues = fnuzValues(e4m3FNUZFormat), fnuzValues(e5m2FNUZFormat)

func fnuzValues(f smallFloat) (values [256]float32) {
	for code := range uint32(128) {
		// Moved into a float32's fields, a value is too small by the difference of the biases.
		moved := math.Float32frombits(code << (mantissaBits32 - f.mantissaBits))
		values[code] = float32(math.Ldexp(float64(moved), int(bias32-f.bias)))
		values[code|0x80] = -values[code]
	}
	values[fnuzNaN] = float32(math.NaN())
	return values
}

var e4m3Values, e5m2Values = func() (e4m3, e5m2 [256]float32) {
	for code := range uint16(256) {
		// Moved into a float16's fields, an E4M3 value is too small by the difference of the biases.
		e4m3[code] = widenFloat16(code&0x80<<8|code&0x7f<<7) * (1 << (15 - 7))
		e5m2[code] = widenFloat16(code << 8)
	}
	e4m3[0x7f], e4m3[0xff] = float32(math.NaN()), float32(math.NaN())
	return e4m3, e5m2
}()

// widen converts len(dst) elements of a 16- or 8-bit float type, exactly.
func widen(t Type, dst []float32, src unsafe.Pointer) {
	switch t {
	case Float16:
		for i, code := range unsafe.Slice((*uint16)(src), len(dst)) {
			dst[i] = widenFloat16(code)
		}
	case BFloat16:
		for i, code := range unsafe.Slice((*uint16)(src), len(dst)) {
			dst[i] = math.Float32frombits(uint32(code) << 16)
		}
	case Float8E4M3:
		lookUp(&e4m3Values, dst, src)
	case Float8E4M3FNUZ:
		lookUp(&e4m3FNUZValues, dst, src)
	case Float8E5M2FNUZ:
		lookUp(&e5m2FNUZValues, dst, src)
	default:
		lookUp(&e5m2Values, dst, src)
	}
}

func lookUp(values *[256]float32, dst []float32, src unsafe.Pointer) {
	for i, code := range unsafe.Slice((*uint8)(src), len(dst)) {
		dst[i] = values[code]
	}
}

func widenFloat16(code uint16) float32 {
	sign, magnitude := uint32(code&0x8000)<<16, uint32(code&0x7fff)
	switch {
	case magnitude < 0x0400:
		return math.Float32frombits(sign | math.Float32bits(float32(magnitude)*0x1p-24))
	case magnitude >= 0x7c00:
		return math.Float32frombits(sign | infinity32 | magnitude<<13)
	}
	return math.Float32frombits(sign | (magnitude<<13 + (bias32-15)<<mantissaBits32))
}

// narrow rounds src to a 16- or 8-bit float type.
func narrow(t Type, dst unsafe.Pointer, src []float32) {
	switch t {
	case Float16:
		narrowTo(float16Format, unsafe.Slice((*uint16)(dst), len(src)), src)
	case BFloat16:
		narrowToBFloat16(unsafe.Slice((*uint16)(dst), len(src)), src)
	case Float8E4M3:
		narrowTo(e4m3Format, unsafe.Slice((*uint8)(dst), len(src)), src)
	case Float8E4M3FNUZ:
		narrowToFNUZ(e4m3FNUZFormat, unsafe.Slice((*uint8)(dst), len(src)), src)
	case Float8E5M2FNUZ:
		narrowToFNUZ(e5m2FNUZFormat, unsafe.Slice((*uint8)(dst), len(src)), src)
	default:
		narrowTo(e5m2Format, unsafe.Slice((*uint8)(dst), len(src)), src)
	}
}

func narrowToFNUZ(f smallFloat, dst []uint8, src []float32) {
	narrowTo(f, dst, src)
	for i, x := range src {
		if isNaN(x) {
			dst[i] = fnuzNaN
		} else if dst[i] == fnuzNaN { // a negative zero
			dst[i] = 0
		}
	}
}

func narrowToBFloat16(dst []uint16, src []float32) {
	dst = dst[:len(src)]
	for i, x := range src {
		bits := math.Float32bits(x)
		bits += 0x7fff + bits>>16&1
		if isNaN(x) {
			bits = math.MaxInt32
		}
		dst[i] = uint16(bits >> 16)
	}
}

// narrowTo lets the adder do the rounding, denormals included. It adds a power of two so large that the
// sum's last place is the format's last place, which leaves the rounded significand in the sum's low bits.
func narrowTo[Code uint8 | uint16](f smallFloat, dst []Code, src []float32) {
	droppedBits := (mantissaBits32 - f.mantissaBits) % 32
	minNormal := (bias32 + 1 - f.bias) << mantissaBits32
	dst = dst[:len(src)]
	for i, x := range src {
		bits := math.Float32bits(x)
		magnitude := min(bits&^signBit32, f.ceiling)
		exponent := max(magnitude&infinity32, minNormal)
		large := exponent + droppedBits<<mantissaBits32
		significand := math.Float32bits(math.Float32frombits(magnitude)+math.Float32frombits(large)) - large
		code := Code((exponent-minNormal)>>droppedBits + significand | bits&signBit32>>((32-f.width)%32))
		if isNaN(x) {
			code = ^Code(0) >> 1
		}
		dst[i] = code
	}
}
