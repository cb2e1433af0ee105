package shoal

import (
	"math"
	"math/bits"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
)

// Buffer describes elements in host memory or on a GPU. It is a small value that owns nothing. The
// zero Buffer may stand for one that a rank does not use, or for an empty one beside another that gives the
// call its type and its kind of memory.
//
// Making a Buffer never fails: a call that is given a bad one returns the error.
type Buffer struct {
	host   unsafe.Pointer
	device uintptr
	count  int
	// The compiler keeps a struct in registers only if it has at most four fields.
	traits
}

type traits struct {
	kind     Type
	onDevice bool
	// made tells an empty slice of int8 from the zero Buffer.
	made bool
}

// word packs the traits of a host buffer into 16 bits.
func (t *traits) word() uint64 {
	if t.made {
		return uint64(t.kind) | 1<<8
	}
	return uint64(t.kind)
}

func brokenBuffer() Buffer { return Buffer{traits: traits{kind: broken, made: true}} }

// Element is the Go types that a Buffer can describe. A []uint16 holds the bits of Float16 or BFloat16
// elements, and a []uint8 may hold 8-bit floats: say which with [Buffer.As].
type Element interface {
	~int8 | ~uint8 | ~uint16 | ~int32 | ~uint32 | ~int64 | ~uint64 | ~int | ~uint | ~float32 | ~float64
}

// typeOf asks arithmetic, which the compiler works out, where reflection would cost every call.
func typeOf[T Element]() Type {
	var zero T
	float, signed := (zero+1)/2 != 0, zero-1 < 0
	switch size := unsafe.Sizeof(zero); {
	case float && size == 4:
		return Float32
	case float:
		return Float64
	case size == 2:
		return bits16
	case signed:
		return [...]Type{1: Int8, 4: Int32, 8: Int64}[size]
	default:
		return [...]Type{1: Uint8, 4: Uint32, 8: Uint64}[size]
	}
}

// Slice describes a Go slice.
func Slice[T Element](elements []T) Buffer {
	return Buffer{
		host: unsafe.Pointer(unsafe.SliceData(elements)), count: len(elements),
		traits: traits{kind: typeOf[T](), made: true},
	}
}

// Device describes count elements at an address on the communicator's GPU.
func Device(address uintptr, t Type, count int) Buffer {
	if !t.valid() || count < 0 || count > maxBytes/t.Size() || address == 0 && count > 0 {
		return brokenBuffer()
	}
	return Buffer{device: address, count: count, traits: traits{t, true, true}}
}

// maxBytes is beyond any memory, and keeps sums of lengths from overflowing.
const maxBytes = math.MaxInt >> 16

// Elements returns the memory of a host buffer as a slice. T must have the size of its elements.
func Elements[T Element](b Buffer) ([]T, error) {
	var zero T
	switch {
	case b.kind == broken:
		return nil, b.check("buffer")
	case b.onDevice:
		return nil, invalidf("the buffer is on a GPU; use Pointer with the GPU's own API")
	case int(unsafe.Sizeof(zero)) != b.elementBytes():
		return nil, invalidf("%T does not have the size of the buffer's elements; use a type of %d bytes", zero, b.elementBytes())
	case uintptr(b.host)%unsafe.Alignof(zero) != 0:
		return nil, invalidf("the buffer is not aligned for %T; read it as bytes, through As", zero)
	}
	return unsafe.Slice((*T)(b.host), b.count), nil
}

// Len returns the number of elements.
func (b Buffer) Len() int { return b.count }

// Type returns the type of the elements.
func (b Buffer) Type() Type { return b.kind }

// Pointer returns the address of the first element.
func (b Buffer) Pointer() uintptr { return uintptr(b.host) | b.device }

// As describes the same bytes as elements of another type, of which they must be a whole number.
func (b Buffer) As(t Type) Buffer {
	bytes, size := b.bytes(), t.Size() // a power of two, which spares front ends two divisions a call
	if b.kind == broken || !t.valid() || bytes&(size-1) != 0 {
		return brokenBuffer()
	}
	b.count, b.kind, b.made = bytes>>bits.TrailingZeros(uint(size)), t, true
	return b
}

// Sub describes elements from to to-1, as b[from:to] would.
func (b Buffer) Sub(from, to int) Buffer {
	if from < 0 || to < from || to > b.count {
		return brokenBuffer()
	}
	if b.onDevice {
		b.device += uintptr(from * b.elementBytes())
	} else if from < b.count { // Go allows no pointer past the end
		b.host = unsafe.Add(b.host, from*b.elementBytes())
	}
	b.count = to - from
	return b
}

func (b *Buffer) elementBytes() int {
	if b.kind == bits16 {
		return 2
	}
	return b.kind.Size()
}

func (b *Buffer) bytes() int { return b.count * b.elementBytes() }

func (b *Buffer) region() call.Region {
	return call.Region{Host: b.host, Device: b.device, Bytes: b.bytes()}
}

func (b *Buffer) check(role string) error {
	switch b.kind {
	case bits16:
		return invalidf("the %s is a []uint16, which is no element type; add .As(shoal.Float16) or .As(shoal.BFloat16)", role)
	case broken:
		return invalidf("the %s came from a bad Sub, As or Device; keep Sub within the length, give As a type that "+
			"divides the bytes, and give Device an address, a type and a count that are valid", role)
	}
	return nil
}
