package reduce

import (
	"math"
	"unsafe"
)

// The portable kernels work on blocks of this many elements. Reading a block of every source before
// writing it to any destination is what lets the two alias.
const blockLen = 128

type (
	integer interface {
		int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64
	}
	float interface{ float32 | float64 }
)

func (k *Kernel) runPortable(dsts, srcs []unsafe.Pointer, bytes, divisor int) {
	switch k.typ {
	case Int8:
		reduceIntegers[int8](k.op, dsts, srcs, bytes, divisor)
	case Uint8:
		reduceIntegers[uint8](k.op, dsts, srcs, bytes, divisor)
	case Int16:
		reduceIntegers[int16](k.op, dsts, srcs, bytes/2, divisor)
	case Uint16:
		reduceIntegers[uint16](k.op, dsts, srcs, bytes/2, divisor)
	case Int32:
		reduceIntegers[int32](k.op, dsts, srcs, bytes/4, divisor)
	case Uint32:
		reduceIntegers[uint32](k.op, dsts, srcs, bytes/4, divisor)
	case Int64:
		reduceIntegers[int64](k.op, dsts, srcs, bytes/8, divisor)
	case Uint64:
		reduceIntegers[uint64](k.op, dsts, srcs, bytes/8, divisor)
	case Float32:
		reduceFloats(k.op, dsts, srcs, bytes/4, divisor, math.Float32frombits(math.MaxInt32))
	case Float64:
		reduceFloats(k.op, dsts, srcs, bytes/8, divisor, math.Float64frombits(math.MaxInt64))
	default:
		reduceSmallFloats(k.typ, k.op, dsts, srcs, bytes, divisor)
	}
}

// elements returns n elements of the array at base, beginning with element first.
func elements[T any](base unsafe.Pointer, first, n int) []T {
	var element T
	return unsafe.Slice((*T)(unsafe.Add(base, first*int(unsafe.Sizeof(element)))), n)
}

func reduceIntegers[T integer](op Op, dsts, srcs []unsafe.Pointer, count, divisor int) {
	var block [blockLen]T
	for first := 0; first < count; first += blockLen {
		acc := block[:min(blockLen, count-first)]
		copy(acc, elements[T](srcs[0], first, len(acc)))
		for _, src := range srcs[1:] {
			combineIntegers(op, acc, elements[T](src, first, len(acc)))
		}
		if divisor > 1 {
			divideIntegers(acc, divisor)
		}
		for _, dst := range dsts {
			copy(elements[T](dst, first, len(acc)), acc)
		}
	}
}

func reduceFloats[T float](op Op, dsts, srcs []unsafe.Pointer, count, divisor int, canonicalNaN T) {
	var block [blockLen]T
	for first := 0; first < count; first += blockLen {
		acc := block[:min(blockLen, count-first)]
		copy(acc, elements[T](srcs[0], first, len(acc)))
		for _, src := range srcs[1:] {
			combineFloats(op, acc, elements[T](src, first, len(acc)))
		}
		if divisor > 1 {
			divideFloats(acc, divisor)
		}
		for i, x := range acc {
			if isNaN(x) {
				acc[i] = canonicalNaN
			}
		}
		for _, dst := range dsts {
			copy(elements[T](dst, first, len(acc)), acc)
		}
	}
}

// reduceSmallFloats serves the 16- and 8-bit floats, which accumulate in float32.
func reduceSmallFloats(t Type, op Op, dsts, srcs []unsafe.Pointer, bytes, divisor int) {
	var block, widened [blockLen]float32
	size := t.Size()
	for offset := 0; offset < bytes; offset += blockLen * size {
		acc := block[:min(blockLen, (bytes-offset)/size)]
		widen(t, acc, unsafe.Add(srcs[0], offset))
		for _, src := range srcs[1:] {
			widen(t, widened[:len(acc)], unsafe.Add(src, offset))
			combineFloats(op, acc, widened[:len(acc)])
		}
		if divisor > 1 {
			divideFloats(acc, divisor)
		}
		result := unsafe.Add(dsts[0], offset)
		narrow(t, result, acc)
		for _, dst := range dsts[1:] {
			copyPortable(unsafe.Add(dst, offset), result, len(acc)*size)
		}
	}
}

func combineIntegers[T integer](op Op, acc, src []T) {
	acc = acc[:len(src)]
	switch op {
	case Prod:
		for i, x := range src {
			acc[i] *= x
		}
	case Max:
		for i, x := range src {
			acc[i] = max(acc[i], x)
		}
	case Min:
		for i, x := range src {
			acc[i] = min(acc[i], x)
		}
	case And:
		for i, x := range src {
			acc[i] &= x
		}
	case Or:
		for i, x := range src {
			acc[i] |= x
		}
	case Xor:
		for i, x := range src {
			acc[i] ^= x
		}
	default:
		add(acc, src)
	}
}

// combineFloats makes one operation per element, so the compiler has nothing to fuse.
func combineFloats[T float](op Op, acc, src []T) {
	acc = acc[:len(src)]
	switch op {
	case Prod:
		for i, x := range src {
			acc[i] *= x
		}
	case Max:
		for i, x := range src {
			if isNaN(acc[i]) {
				acc[i] = x
			} else if !isNaN(x) {
				acc[i] = max(acc[i], x) // the built-in orders -0 below +0
			}
		}
	case Min:
		for i, x := range src {
			if isNaN(acc[i]) {
				acc[i] = x
			} else if !isNaN(x) {
				acc[i] = min(acc[i], x)
			}
		}
	default:
		add(acc, src)
	}
}

// add is unrolled because sums are most of the work and the compiler unrolls nothing.
func add[T integer | float](acc, src []T) {
	i := 0
	for ; i+4 <= len(src); i += 4 {
		a, x := (*[4]T)(acc[i:i+4]), (*[4]T)(src[i:i+4])
		a[0] += x[0]
		a[1] += x[1]
		a[2] += x[2]
		a[3] += x[3]
	}
	for ; i < len(src); i++ {
		acc[i] += src[i]
	}
}

// divideIntegers divides in 64 bits, because the divisor need not fit in T.
func divideIntegers[T integer](sums []T, divisor int) {
	if signed := ^T(0) < 0; signed {
		for i, x := range sums {
			sums[i] = T(int64(x) / int64(divisor))
		}
		return
	}
	for i, x := range sums {
		sums[i] = T(uint64(x) / uint64(divisor))
	}
}

func divideFloats[T float](sums []T, divisor int) {
	for i := range sums {
		sums[i] /= T(divisor)
	}
}

func isNaN[T float](x T) bool { return x != x } //nolint:gocritic // only NaN differs from itself
