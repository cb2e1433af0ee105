// Package oracle gives tests the expected result of a reduction, and inputs worth reducing.
//
// It shares only the names of types and ops with package reduce and reaches the same bits another way:
// one element at a time, in float64, rounding by a search among the type's values. Buffers are
// little-endian. Misuse panics, since the caller is a test.
package oracle

import (
	"bytes"
	"fmt"
	"math"

	"github.com/shoal/shoal/internal/reduce"
)

// Reduce combines the inputs in rank order. Avg divides by len(inputs).
func Reduce(t reduce.Type, op reduce.Op, inputs [][]byte) []byte {
	size := t.Size()
	if !op.AppliesTo(t) {
		panic(fmt.Sprintf("oracle: %v does not apply to %v", op, t))
	}
	for rank, input := range inputs {
		if len(input) != len(inputs[0]) || len(input)%size != 0 {
			panic(fmt.Sprintf("oracle: rank %d has %d bytes of %v, rank 0 has %d", rank, len(input), t, len(inputs[0])))
		}
	}
	result := make([]byte, len(inputs[0]))
	column := make([]uint64, len(inputs))
	for i := range len(result) / size {
		for rank, input := range inputs {
			column[rank] = load(input, size, i)
		}
		if t.IsFloat() {
			store(result, size, i, reduceFloats(formats[t], op, column))
		} else {
			store(result, size, i, reduceIntegers(t, op, column))
		}
	}
	return result
}

// Scale multiplies every element of input by scalar, which is one element of type t.
func Scale(t reduce.Type, input, scalar []byte) []byte {
	return Reduce(t, reduce.Prod, [][]byte{input, bytes.Repeat(scalar[:t.Size()], len(input)/t.Size())})
}

// reduceFloats may compute float32 results in float64 and round again: with more than twice the
// precision, a sum, product or quotient never suffers from double rounding.
func reduceFloats(f *format, op reduce.Op, column []uint64) uint64 {
	acc := f.decode(column[0])
	for _, code := range column[1:] {
		acc = f.roundToAccumulator(combineFloats(op, acc, f.decode(code)))
	}
	if op == reduce.Avg {
		acc = f.roundToAccumulator(acc / float64(len(column)))
	}
	return f.encode(acc)
}

func combineFloats(op reduce.Op, a, b float64) float64 {
	switch {
	case op == reduce.Sum || op == reduce.Avg:
		return a + b
	case op == reduce.Prod:
		return a * b
	case math.IsNaN(a):
		return b
	case math.IsNaN(b):
		return a
	case op == reduce.Max:
		return math.Max(a, b)
	default:
		return math.Min(a, b)
	}
}

// reduceIntegers keeps elements in the top bits of a word, where they wrap and compare at their own width.
func reduceIntegers(t reduce.Type, op reduce.Op, column []uint64) uint64 {
	padding := 64 - 8*t.Size()
	signed := t == reduce.Int8 || t == reduce.Int32 || t == reduce.Int64
	acc := column[0] << padding
	for _, code := range column[1:] {
		x := code << padding
		switch op {
		case reduce.Prod:
			acc *= code
		case reduce.Max, reduce.Min:
			greater := x > acc
			if signed {
				greater = int64(x) > int64(acc)
			}
			if greater == (op == reduce.Max) {
				acc = x
			}
		case reduce.And:
			acc &= x
		case reduce.Or:
			acc |= x
		case reduce.Xor:
			acc ^= x
		default:
			acc += x
		}
	}
	switch {
	case op != reduce.Avg:
		return acc >> padding
	case signed:
		return uint64((int64(acc) >> padding) / int64(len(column)))
	default:
		return (acc >> padding) / uint64(len(column))
	}
}

// load returns the bits of element i.
func load(buffer []byte, size, i int) (code uint64) {
	for position, b := range buffer[i*size:][:size] {
		code |= uint64(b) << (8 * position)
	}
	return code
}

// store makes the low bits of code element i.
func store(buffer []byte, size, i int, code uint64) {
	for position := range size {
		buffer[i*size+position] = byte(code >> (8 * position))
	}
}
