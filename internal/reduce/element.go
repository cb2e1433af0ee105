package reduce

import (
	"math"
	"unsafe"
)

// Encode stores v at dst as one element of type t. Floats round as a reduction's result does. Integers
// truncate toward zero and wrap at the element's width; v must fit in an int64 or a uint64.
func Encode(t Type, dst unsafe.Pointer, v float64) {
	switch t {
	case Int8, Uint8:
		*(*uint8)(dst) = uint8(truncate(v))
	case Int32, Uint32:
		*(*uint32)(dst) = uint32(truncate(v))
	case Int64, Uint64:
		*(*uint64)(dst) = truncate(v)
	case Float32:
		*(*float32)(dst) = float32(v)
		if isNaN(v) {
			*(*uint32)(dst) = math.MaxInt32
		}
	case Float64:
		*(*float64)(dst) = v
		if isNaN(v) {
			*(*uint64)(dst) = math.MaxInt64
		}
	default:
		narrow(t, dst, []float32{roundToOdd(v)})
	}
}

// Decode returns the element of type t at src. Only 64-bit integers can lose precision.
func Decode(t Type, src unsafe.Pointer) float64 {
	switch t {
	case Int8:
		return float64(*(*int8)(src))
	case Uint8:
		return float64(*(*uint8)(src))
	case Int32:
		return float64(*(*int32)(src))
	case Uint32:
		return float64(*(*uint32)(src))
	case Int64:
		return float64(*(*int64)(src))
	case Uint64:
		return float64(*(*uint64)(src))
	case Float32:
		return float64(*(*float32)(src))
	case Float64:
		return *(*float64)(src)
	default:
		var wide [1]float32
		widen(t, wide[:], src)
		return float64(wide[0])
	}
}

// truncate returns v's integer part in two's complement.
func truncate(v float64) uint64 {
	if v < 0 {
		return uint64(int64(v))
	}
	return uint64(v)
}

// roundToOdd converts v so that rounding the result to a narrower type is the same as rounding v itself.
func roundToOdd(v float64) float32 {
	nearest := float32(v)
	if float64(nearest) == v || isNaN(v) {
		return nearest
	}
	bits := math.Float32bits(nearest)
	if math.Abs(float64(nearest)) > math.Abs(v) {
		bits--
	}
	return math.Float32frombits(bits | 1)
}
