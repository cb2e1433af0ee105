package reduce_test

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/reduce"
)

var smallFloats = []reduce.Type{
	reduce.Float16, reduce.BFloat16, reduce.Float8E4M3, reduce.Float8E5M2, reduce.Float8E4M3FNUZ, reduce.Float8E5M2FNUZ,
}

// codes returns 65536 elements of an 8- or 16-bit type: the low bits of code(0), code(1) and so on.
func codes(typ reduce.Type, code func(i int) int) (buffer []byte) {
	for i := range 1 << 16 {
		if typ.Size() == 1 {
			buffer = append(buffer, byte(code(i)))
		} else {
			buffer = binary.LittleEndian.AppendUint16(buffer, uint16(code(i)))
		}
	}
	return buffer
}

// expectAtEveryLevel asks the oracle once, since it is the slow part.
func expectAtEveryLevel(t *testing.T, name string, typ reduce.Type, op reduce.Op, inputs ...[]byte) {
	t.Helper()
	t.Run(fmt.Sprint(typ, "/", op, "/", name), func(t *testing.T) {
		want := oracle.Reduce(typ, op, inputs)
		reduce.ForEachSet(t, func(t *testing.T, set reduce.InstructionSet) {
			got := make([]byte, len(want))
			set.Kernel(typ, op).Run(pointers(got), pointers(inputs...), len(got), len(inputs))
			expectElements(t, typ, got, want, inputs...)
		})
	})
}

func TestEveryCodeSurvivesWideningAndNarrowing(t *testing.T) {
	for _, typ := range smallFloats {
		expectAtEveryLevel(t, "alone", typ, reduce.Sum, codes(typ, func(i int) int { return i }))
	}
}

func TestEveryPairOfFloat8Codes(t *testing.T) {
	for _, typ := range smallFloats[2:] {
		a, b := codes(typ, func(i int) int { return i }), codes(typ, func(i int) int { return i >> 8 })
		for op := range reduce.Avg + 1 {
			expectAtEveryLevel(t, "pairs", typ, op, a, b)
		}
	}
}

// Averages of neighbouring codes land on every rounding boundary, and on either side of it.
func TestEveryRoundingBoundary(t *testing.T) {
	for _, typ := range smallFloats {
		lower, upper := codes(typ, func(i int) int { return i }), codes(typ, func(i int) int { return i + 1 })
		expectAtEveryLevel(t, "below", typ, reduce.Avg, lower, lower, upper)
		expectAtEveryLevel(t, "tie", typ, reduce.Avg, lower, upper)
		expectAtEveryLevel(t, "above", typ, reduce.Avg, lower, upper, upper)
	}
}

func TestEvery16BitCodeWithWildPartners(t *testing.T) {
	rng := rand.New(rand.NewPCG(4, 4))
	for _, typ := range []reduce.Type{reduce.Float16, reduce.BFloat16} {
		every := codes(typ, func(i int) int { return i })
		for op := range reduce.Avg + 1 {
			expectAtEveryLevel(t, "wild", typ, op, every, oracle.Wild(rng, typ, 1<<16))
		}
	}
}

func TestEveryPairOfSpecialValues(t *testing.T) {
	for typ := reduce.Float16; typ < reduce.NumTypes; typ++ {
		// Every combination of top and bottom bits yields zeros, denormals, infinities, extremes and NaNs.
		var specials [][]byte
		for _, top := range []uint64{0, 0x3c00, 0x7bff, 0x7c00, 0x7e00, 0x7f7f, 0x7f80, 0x7fef, 0x7ff0, 0x7fff} {
			for _, sign := range []uint64{0, 0x8000} {
				for _, bottom := range []uint64{0, 1} {
					code := (sign|top)<<48>>(64-8*typ.Size()) | bottom
					specials = append(specials, binary.LittleEndian.AppendUint64(nil, code)[:typ.Size()])
				}
			}
		}
		var a, b []byte
		for _, x := range specials {
			for _, y := range specials {
				a, b = append(a, x...), append(b, y...)
			}
		}
		for op := range reduce.Avg + 1 {
			expectAtEveryLevel(t, "pairs", typ, op, a, b)
		}
	}
}
