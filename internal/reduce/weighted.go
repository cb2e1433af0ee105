package reduce

import (
	"math"
	"unsafe"

	"github.com/shoal/shoal/internal/fpenv"
)

// The arithmetic of dispatch and combine, on rows of Float32, Float16 or BFloat16. Every step is rounded to float32.

// DotSums is how many partial sums a dot product has. They take 16 bytes of the rows in turn, and are then folded in halves.
const DotSums = 32

// WeightedSum multiplies each term by its weight, and adds the products to zero in order.
func WeightedSum(t Type, dst unsafe.Pointer, terms []unsafe.Pointer, weights []float32, count int) {
	defer fpenv.Default().Restore()
	first := 0
	if whole := count &^ (normBlock - 1); whole > 0 && len(terms) > 0 &&
		activeLevel.weightedSum(t, dst, terms, unsafe.Pointer(&weights[:len(terms)][0]), whole*t.Size()) {
		first = whole
	}
	for ; first < count; first += normBlock {
		var sums, values [normBlock]float32
		length := min(normBlock, count-first)
		for i, term := range terms {
			loadFloats(t, values[:length], term, first)
			for j, value := range values[:length] {
				sums[j] += float32(value * weights[i])
			}
		}
		storeFloats(t, dst, sums[:length], first)
	}
}

// DotAndScale returns the dot product of two rows, and then multiplies the first by a weight.
func DotAndScale(t Type, row, other unsafe.Pointer, weight float32, count int) float32 {
	defer fpenv.Default().Restore()
	var sums [DotSums]float32
	var values, others [normBlock]float32
	perSum, turn := 16/t.Size(), 0
	for first := 0; first < count; first += normBlock {
		length := min(normBlock, count-first)
		loadFloats(t, values[:length], row, first)
		loadFloats(t, others[:length], other, first)
		for start := 0; start < length; start, turn = start+perSum, (turn+1)%DotSums {
			sum := sums[turn]
			for i := start; i < min(start+perSum, length); i++ {
				sum += float32(values[i] * others[i])
				values[i] *= weight
			}
			sums[turn] = sum
		}
		storeFloats(t, row, values[:length], first)
	}
	for half := DotSums / 2; half > 0; half /= 2 {
		for i := range half {
			sums[i] += sums[i+half]
		}
	}
	return canonicalFloat(sums[0])
}

// BlockScale rounds a row to 8-bit floats, as a Norm does under GroupScale. A group is a multiple of 64 elements.
func BlockScale(t, out Type, codes unsafe.Pointer, scales []float32, src unsafe.Pointer, group int) {
	defer fpenv.Default().Restore()
	r := activeLevel.rowRoutines(t, out)
	for i := range scales {
		values := unsafe.Add(src, i*group*t.Size())
		r.peak(unsafe.Pointer(&scales[i]), values, group)
		scales[i] = scaleFor(out, scales[i])
		r.quantise(unsafe.Add(codes, i*group), values, group, 1/scales[i])
	}
}

func canonicalFloat(value float32) float32 {
	if isNaN(value) {
		return math.Float32frombits(math.MaxInt32)
	}
	return value
}

func loadFloats(t Type, values []float32, row unsafe.Pointer, first int) {
	if row = unsafe.Add(row, first*t.Size()); t == Float32 {
		copyPortable(unsafe.Pointer(&values[0]), row, 4*len(values))
	} else {
		widen(t, values, row)
	}
}

func storeFloats(t Type, row unsafe.Pointer, values []float32, first int) {
	if row = unsafe.Add(row, first*t.Size()); t != Float32 {
		narrow(t, row, values)
		return
	}
	for i, value := range values {
		values[i] = canonicalFloat(value)
	}
	copyPortable(row, unsafe.Pointer(&values[0]), 4*len(values))
}
