// Package quant holds the block-scaled wire formats of compressed collectives, and their arithmetic on the host.
// The GPU's kernels give the same bits.
//
// A message of n blocks is their 32n codes, then n bfloat16 scales. An element's value is its code's times its
// block's scale, a product that float32 holds exactly. The last block is padded with zeros.
//
// Short codes lie in planes, so that every access is aligned. The first has 16 bytes for each block: byte j holds the
// low four bits of code j, and above them those of code j+16. For six bits a second has 8: from its low end, byte j
// holds the top two bits of codes j, j+8, j+16 and j+24.
package quant

import "github.com/shoal/shoal/internal/reduce"

//go:generate go run -C gen . -dir ..

// Format is the meaning of a code.
type Format uint8

// The formats. FP8 is the OCP's E4M3 on every device.
const (
	FP8 Format = iota
	Int8
	Int6
	Int4
	NumFormats
)

// A scale is its block's largest magnitude times the factor, cut to a bfloat16. The cut loses less than 1/128, so no
// code needs clamping. FP8 aims at a power of two, and not at 448, so that the largest element keeps 8 bits. The short
// codes aim at their largest value for the same reason.
var formats = [NumFormats]struct {
	name   string
	bits   int
	factor float32
	steps  float64 // the largest magnitude over the bound of an integer's error
}{
	FP8:  {"fp8", 8, 1.0 / 256, 0},
	Int8: {"int8", 8, 1 / 126.5, 250},
	Int6: {"int6", 6, 1.0 / 31, 61},
	Int4: {"int4", 4, 1.0 / 7, 13.9},
}

func (f Format) String() string { return formats[f].name }

// A block's length in elements, and on the wire in the longest format.
const (
	BlockLength    = 32
	MostBlockBytes = BlockLength + scaleBytes

	nibbleBytes, topBytes, scaleBytes = BlockLength / 2, BlockLength / 4, 2
)

// BlockBytes returns a block's length on the wire.
func (f Format) BlockBytes() int { return formats[f].bits*BlockLength/8 + scaleBytes }

// Blocks returns how many blocks hold that many elements.
func Blocks(count int) int { return (count + BlockLength - 1) / BlockLength }

// WireBytes returns the length of a message of that many elements.
func (f Format) WireBytes(count int) int { return Blocks(count) * f.BlockBytes() }

// AppliesTo reports whether elements of a type can be compressed.
func AppliesTo(t reduce.Type) bool {
	return t == reduce.Float32 || t == reduce.BFloat16 || t == reduce.Float16
}

const (
	// leastScale is the smallest normal number, whose reciprocal is finite.
	leastScale = 0x0080
	// spoiledScale is a NaN. It marks a block with a NaN or an infinity, whose codes are zero.
	spoiledScale = 0x7fff
)

// Bound returns the most that one rounding of each term moves a sum of up to 512 terms. The magnitude is the sum of
// the terms' magnitudes, and largest that of the largest magnitudes in their blocks. Rounding the sum as well
// at most doubles it.
func (f Format) Bound(magnitude, largest float64, terms int) float64 {
	floor := float64(terms) * 0x1p-126 // in blocks too small for the least scale
	if f == FP8 {
		return magnitude/16 + largest/200_000 + floor
	}
	return largest/formats[f].steps + floor
}
