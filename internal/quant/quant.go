// Package quant holds the block-scaled wire formats of compressed collectives, and their arithmetic on the host.
// The GPU's kernels give the same bits.
//
// A message of n blocks is 32n one-byte codes, then n bfloat16 scales. An element's value is its code's times its
// block's scale, a product that float32 holds exactly. The last block is padded with zeros.
package quant

import "github.com/shoal/shoal/internal/reduce"

//go:generate go run -C gen . -dir ..

// Format is the meaning of a code.
type Format uint8

// The formats. FP8 is the OCP's E4M3 on every device.
const (
	FP8 Format = iota
	Int8
)

func (f Format) String() string { return [...]string{FP8: "fp8", Int8: "int8"}[f] }

// A block's length in elements, and on the wire.
const (
	BlockLength = 32
	BlockBytes  = BlockLength + scaleBytes
	scaleBytes  = 2
)

// Blocks returns how many blocks hold that many elements.
func Blocks(count int) int { return (count + BlockLength - 1) / BlockLength }

// WireBytes returns the length of a message of that many elements.
func WireBytes(count int) int { return Blocks(count) * BlockBytes }

// AppliesTo reports whether elements of a type can be compressed.
func AppliesTo(t reduce.Type) bool {
	return t == reduce.Float32 || t == reduce.BFloat16 || t == reduce.Float16
}

// A scale is its block's largest magnitude times one of these, cut to a bfloat16. The cut loses less than 1/128,
// so no code needs clamping. FP8 aims at a power of two, and not at 448, so that the largest element keeps 8 bits.
const (
	fp8Factor  = float32(1.0 / 256)
	int8Factor = float32(1 / 126.5)
)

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
	return largest/250 + floor
}
