package drivertest

import (
	"math"
	"sort"
)

// format is a 16-bit float, by the width of its fraction.
type format int

const (
	float16  format = 10
	bfloat16 format = 7
	signBit         = 0x8000
	nan16           = 0x7fff
)

func (f format) infinity() int { return (1<<(15-f) - 1) << f }

// magnitude gives infinity the value that the next exponent would have, which is how it rounds.
func (f format) magnitude(bits int) float64 {
	exponent, fraction := bits>>f, bits&(1<<f-1)
	if exponent > 0 {
		fraction += 1 << f
	}
	bias := 1<<(14-f) - 1
	return math.Ldexp(float64(fraction), max(exponent, 1)-bias-int(f))
}

// narrow searches for the nearest value, so it shares no trick with what it checks.
func (f format) narrow(value float32) uint32 {
	wide := float64(value)
	if math.IsNaN(wide) {
		return nan16
	}
	bits := sort.Search(f.infinity(), func(bits int) bool {
		middle := (f.magnitude(bits) + f.magnitude(bits+1)) / 2
		return math.Abs(wide) < middle || math.Abs(wide) == middle && bits%2 == 0
	})
	if math.Signbit(wide) {
		bits |= signBit
	}
	return uint32(bits)
}

func (f format) widen(bits int) float32 {
	value := float32(f.magnitude(bits &^ signBit))
	switch {
	case bits&^signBit > f.infinity():
		return float32(math.NaN())
	case bits&^signBit == f.infinity():
		value = float32(math.Inf(1))
	}
	if bits&signBit != 0 {
		return -value
	}
	return value
}

func sameFloat(bits uint32, want float32) bool {
	return bits == math.Float32bits(want) || math.IsNaN(float64(want)) && math.IsNaN(float64(math.Float32frombits(bits)))
}

// testArithmetic tries every rounding boundary of both formats, and the floats on either side.
func testArithmetic(r *Rig) {
	floats := []uint32{0, 0x7f800000, 0x7f800001, 0xffc00000, 0x7f7fffff}
	for _, f := range []format{float16, bfloat16} {
		for bits := range f.infinity() {
			middle := math.Float32bits(float32((f.magnitude(bits) + f.magnitude(bits+1)) / 2))
			floats = append(floats, middle-1, middle, middle+1)
		}
	}
	packs := make([][4]uint32, len(floats))
	for i, bits := range floats {
		packs[i] = [4]uint32{bits, uint32(uint16(i))}
	}
	p := r.zeroed(16*len(packs), 0)
	r.must(r.Device.Upload(p, asBytes(packs), 0))
	r.launch(r.convert, 4, 0, p, uintptr(len(packs)))
	r.must(r.Device.Download(asBytes(packs), p, 0))

	for i, got := range packs {
		value := math.Float32frombits(floats[i])
		for word, f := range []format{float16, bfloat16} {
			low := f.narrow(value)
			high := low ^ signBit
			if low == nan16 {
				high = nan16
			}
			if want := low | high<<16; got[word] != want {
				r.Fatalf("%#x and its negation narrow to %#x with %d fraction bits, want %#x", floats[i], got[word], f, want)
			}
		}
		if want := float16.widen(int(uint16(i))); !sameFloat(got[2], want) {
			r.Fatalf("float16 %#x widens to %#x, want %g", uint16(i), got[2], want)
		}
		// The conversion keeps Go from fusing the operations.
		if want := float32(value*value) - 1; !sameFloat(got[3], want) {
			r.Fatalf("%g squared, minus one, is %#x, want %#x", value, got[3], math.Float32bits(want))
		}
	}
}
