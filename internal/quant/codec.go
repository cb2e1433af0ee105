package quant

import (
	"unsafe"

	"github.com/shoal/shoal/internal/fpenv"
	"github.com/shoal/shoal/internal/reduce"
)

// layout is how blocks lie in memory: as elements of a type, or as codes and scales.
type layout uint8

const (
	asFloat32 layout = iota
	asFloat16
	asBFloat16
	asFP8
	asInt8
	asInt6
	asInt4
	numLayouts
)

func (l layout) packed() bool { return l >= asFP8 }

func (l layout) format() Format { return Format(l - asFP8) }

// dataBytes is a block's length in its first plane.
func (l layout) dataBytes() int {
	return [numLayouts]int{128, 64, 64, 32, 32, nibbleBytes, nibbleBytes}[l]
}

func (l layout) elementBytes() int { return l.dataBytes() / BlockLength }

// run is consecutive blocks.
type run struct {
	layout             layout
	data, tops, scales unsafe.Pointer
}

func (r run) from(block int) run {
	r.data = unsafe.Add(r.data, block*r.layout.dataBytes())
	if r.layout == asInt6 {
		r.tops = unsafe.Add(r.tops, block*topBytes)
	}
	if r.layout.packed() {
		r.scales = unsafe.Add(r.scales, block*scaleBytes)
	}
	return r
}

// Operand is a caller's elements, or a message.
type Operand struct {
	Data   unsafe.Pointer
	Packed bool
}

// Elements returns the operand for memory that holds the codec's type.
func Elements(data unsafe.Pointer) Operand { return Operand{Data: data} }

// Message returns the operand for memory that holds the codec's format.
func Message(data unsafe.Pointer) Operand { return Operand{Data: data, Packed: true} }

// tileBlocks keeps a sum in the first-level cache while its terms pass.
const tileBlocks = 64

// Codec converts between one type and one format. It is for one goroutine at a time, and needs Reset first.
type Codec struct {
	elements, message layout
	routines          *routines
	sum               [tileBlocks * BlockLength]float32
	// last holds a short last block, padded.
	last     [BlockLength]float32
	quotient [1]unsafe.Pointer
}

// Reset chooses the format and the type, to which it must apply.
func (c *Codec) Reset(f Format, t reduce.Type) {
	c.message, c.elements, c.routines = asFP8+layout(f), asFloat32, active
	switch t {
	case reduce.Float16:
		c.elements = asFloat16
	case reduce.BFloat16:
		c.elements = asBFloat16
	}
}

// Convert encodes elements as a message, or decodes one.
func (c *Codec) Convert(dst, src Operand, count int) {
	defer fpenv.Default().Restore()
	to, from, whole := c.runOf(dst, count), c.runOf(src, count), count/BlockLength
	if whole > 0 {
		c.routines.convert(to, from, whole)
	}
	if rest := count % BlockLength; rest > 0 {
		c.store(to.from(whole), c.padded(from.from(whole), rest), rest)
	}
}

// Sum adds the terms in order in float32, divides by the divisor unless it is zero, and stores the result.
// The destination may be a term.
func (c *Codec) Sum(dst Operand, terms []Operand, count, divisor int) {
	defer fpenv.Default().Restore()
	sum := run{layout: asFloat32, data: unsafe.Pointer(&c.sum)}
	for done := 0; done < count; {
		length := min(count-done, len(c.sum))
		if length > BlockLength {
			length -= length % BlockLength // a short block takes a turn of its own
		}
		first, blocks := done/BlockLength, Blocks(length)
		for i, term := range terms {
			if from := c.padded(c.runOf(term, count).from(first), length); i == 0 {
				c.routines.convert(sum, from, blocks)
			} else {
				c.routines.add(sum, from, blocks)
			}
		}
		if divisor != 0 {
			c.quotient[0] = sum.data
			reduce.KernelFor(reduce.Float32, reduce.Avg).Run(c.quotient[:], c.quotient[:], 4*length, divisor)
		}
		c.store(c.runOf(dst, count).from(first), sum, length)
		done += length
	}
}

func (c *Codec) runOf(o Operand, count int) run {
	if !o.Packed || count == 0 {
		return run{layout: c.elements, data: o.Data}
	}
	blocks, codeBytes := Blocks(count), c.message.format().BlockBytes()-scaleBytes
	return run{c.message, o.Data, unsafe.Add(o.Data, blocks*c.message.dataBytes()), unsafe.Add(o.Data, blocks*codeBytes)}
}

// padded returns a run that can be read in whole blocks. The length is whole blocks, or less than one.
func (c *Codec) padded(r run, length int) run {
	if length >= BlockLength || r.layout.packed() {
		return r
	}
	clear(c.last[:])
	reduce.Copy(unsafe.Pointer(&c.last), r.data, length*r.layout.elementBytes())
	return run{layout: r.layout, data: unsafe.Pointer(&c.last)}
}

// store is convert for a length that is whole blocks, or less than one.
func (c *Codec) store(to, from run, length int) {
	if length >= BlockLength || to.layout.packed() {
		c.routines.convert(to, from, Blocks(length))
		return
	}
	c.routines.convert(run{layout: to.layout, data: unsafe.Pointer(&c.last)}, from, 1)
	reduce.Copy(to.data, unsafe.Pointer(&c.last), length*to.layout.elementBytes())
}

// routines is the work on whole blocks, of which there is at least one, for one instruction set. In convert,
// one side is float32 or just one is packed. In add, the sum is float32.
type routines struct {
	convert, add func(to, from run, blocks int)
}
