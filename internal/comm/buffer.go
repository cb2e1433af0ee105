package comm

import (
	"math"
	"math/bits"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/reduce"
)

// Buffer is a caller's elements, in host memory or on a GPU. The zero Buffer has no type and no place.
type Buffer struct {
	Host   unsafe.Pointer
	Device uintptr
	Count  int
	// The compiler keeps a struct in registers only if it has at most four fields.
	Traits
}

// Traits is what the two buffers of a call must have in common.
type Traits struct {
	Type     reduce.Type
	OnDevice bool
	// Made tells an empty slice of int8 from the zero Buffer.
	Made bool
}

// The types of buffers that no call accepts.
const (
	Bits16 reduce.Type = 254 + iota // a []uint16 that has not been through As
	broken                          // the result of a bad Sub, As or DeviceBuffer
)

// MaxBytes is beyond any memory, and keeps sums of lengths from overflowing.
const MaxBytes = math.MaxInt >> 16

// SizeOf returns the bytes in one element, or 0 if t is not an element type.
func SizeOf(t reduce.Type) int {
	if !isElement(t) {
		return 0
	}
	return t.Size()
}

func isElement(t reduce.Type) bool { return t < reduce.NumHostTypes }

func fitsMemory(t reduce.Type, count int) bool {
	return isElement(t) && count >= 0 && count <= MaxBytes/t.Size()
}

// word packs the traits of a host buffer into 16 bits.
func (t *Traits) word() uint64 {
	if t.Made {
		return uint64(t.Type) | 1<<8
	}
	return uint64(t.Type)
}

func brokenBuffer() Buffer { return Buffer{Traits: Traits{Type: broken, Made: true}} }

// DeviceBuffer describes memory on a GPU. If the arguments are bad, so is the buffer, and a call rejects it.
func DeviceBuffer(address uintptr, t reduce.Type, count int) Buffer {
	if !fitsMemory(t, count) || address == 0 && count > 0 {
		return brokenBuffer()
	}
	return Buffer{Device: address, Count: count, Traits: Traits{t, true, true}}
}

// Elements returns the memory of a host buffer as a slice. T must have the size of its elements.
func Elements[T any](b Buffer) ([]T, error) {
	var zero T
	switch {
	case b.Type == broken:
		return nil, b.check("buffer")
	case b.OnDevice:
		return nil, fault.Invalidf("the buffer is on a GPU; use Pointer with the GPU's own API")
	case int(unsafe.Sizeof(zero)) != b.elementBytes():
		return nil, fault.Invalidf("%T does not have the size of the buffer's elements; use a type of %d bytes", zero, b.elementBytes())
	case uintptr(b.Host)%unsafe.Alignof(zero) != 0:
		return nil, fault.Invalidf("the buffer is not aligned for %T; read it as bytes, through As", zero)
	}
	return unsafe.Slice((*T)(b.Host), b.Count), nil
}

// Pointer returns the address of the first element.
func (b Buffer) Pointer() uintptr { return uintptr(b.Host) | b.Device }

// As describes the same bytes as elements of another type, of which they must be a whole number.
func (b Buffer) As(t reduce.Type) Buffer {
	bytes, size := b.bytes(), SizeOf(t) // a power of two, which spares two divisions
	if b.Type == broken || !isElement(t) || bytes&(size-1) != 0 {
		return brokenBuffer()
	}
	b.Count, b.Type, b.Made = bytes>>bits.TrailingZeros(uint(size)), t, true
	return b
}

// Sub describes elements from to to-1, as b[from:to] would.
func (b Buffer) Sub(from, to int) Buffer {
	if from < 0 || to < from || to > b.Count {
		return brokenBuffer()
	}
	if b.OnDevice {
		b.Device += uintptr(from * b.elementBytes())
	} else if from < b.Count { // Go allows no pointer past the end
		b.Host = unsafe.Add(b.Host, from*b.elementBytes())
	}
	b.Count = to - from
	return b
}

func (b *Buffer) elementBytes() int {
	if b.Type == Bits16 {
		return 2
	}
	return SizeOf(b.Type)
}

func (b *Buffer) bytes() int { return b.Count * b.elementBytes() }

func (b *Buffer) region() call.Region {
	return call.Region{Host: b.Host, Device: b.Device, Bytes: b.bytes()}
}

func (b *Buffer) check(role string) error {
	switch b.Type {
	case Bits16:
		return fault.Invalidf("the %s is a []uint16, which is no element type; add .As(shoal.Float16) or .As(shoal.BFloat16)", role)
	case broken:
		return fault.Invalidf("the %s came from a bad Sub, As or Device; keep Sub within the length, give As a type that "+
			"divides the bytes, and give Device an address, a type and a count that are valid", role)
	}
	return nil
}
