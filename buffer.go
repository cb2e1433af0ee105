package shoal

import (
	"unsafe"

	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/reduce"
)

// Buffer describes elements in host memory or on a GPU. It is a small value that owns nothing. Pass the zero Buffer for a
// buffer that this rank does not use, such as Reduce's dst on a rank that is not the root. It may also stand for an empty
// buffer, if the call's other buffer gives the type and the kind of memory.
//
// Making a Buffer never fails: a call that is given a bad one returns the error.
type Buffer struct{ core comm.Buffer }

// Element is the Go types that a Buffer can describe. A []uint16 holds the bits of Float16 or BFloat16
// elements, and a []uint8 may hold 8-bit floats: say which with [Buffer.As].
type Element interface {
	~int8 | ~uint8 | ~uint16 | ~int32 | ~uint32 | ~int64 | ~uint64 | ~int | ~uint | ~float32 | ~float64
}

// typeOf tells the types apart by arithmetic, which the compiler works out. Reflection would slow every call.
func typeOf[T Element]() Type {
	var zero T
	float, signed := (zero+1)/2 != 0, zero-1 < 0
	switch size := unsafe.Sizeof(zero); {
	case float && size == 4:
		return Float32
	case float:
		return Float64
	case size == 2:
		return Type(comm.Bits16)
	case signed:
		return [...]Type{1: Int8, 4: Int32, 8: Int64}[size]
	default:
		return [...]Type{1: Uint8, 4: Uint32, 8: Uint64}[size]
	}
}

// Slice describes a Go slice.
func Slice[T Element](elements []T) Buffer {
	return Buffer{comm.Buffer{
		Host: unsafe.Pointer(unsafe.SliceData(elements)), Count: len(elements),
		Traits: comm.Traits{Type: reduce.Type(typeOf[T]()), Made: true},
	}}
}

// Device describes count elements at an address on the communicator's GPU.
func Device(address uintptr, t Type, count int) Buffer {
	return Buffer{comm.DeviceBuffer(address, reduce.Type(t), count)}
}

// Elements returns the memory of a host buffer as a slice. T must have the size of its elements.
func Elements[T Element](b Buffer) ([]T, error) {
	elements, err := comm.Elements[T](b.core)
	return elements, public(err)
}

// Len returns the number of elements.
func (b Buffer) Len() int { return b.core.Count }

// Type returns the type of the elements.
func (b Buffer) Type() Type { return Type(b.core.Type) }

// Pointer returns the address of the first element.
func (b Buffer) Pointer() uintptr { return b.core.Pointer() }

// As describes the same bytes as elements of another type, of which they must be a whole number.
func (b Buffer) As(t Type) Buffer { return Buffer{b.core.As(reduce.Type(t))} }

// Sub describes elements from to to-1, as b[from:to] would.
func (b Buffer) Sub(from, to int) Buffer { return Buffer{b.core.Sub(from, to)} }
