package oracle

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/shoal/shoal/internal/reduce"
)

func element(t reduce.Type, code uint64) []byte {
	buffer := make([]byte, t.Size())
	store(buffer, t.Size(), 0, code)
	return buffer
}

func TestKnownResults(t *testing.T) {
	for _, c := range []struct {
		name   string
		typ    reduce.Type
		op     reduce.Op
		inputs []uint64
		want   uint64
	}{
		{"a tie goes down to even", reduce.Float16, reduce.Sum, []uint64{0x6800, 0x3c00}, 0x6800},
		{"a tie goes up to even", reduce.Float16, reduce.Sum, []uint64{0x6801, 0x3c00}, 0x6802},
		{"rounding happens once", reduce.BFloat16, reduce.Sum, []uint64{0x4380, 0x3f80, 0x3f80}, 0x4381},
		{"float32 rounds at every step", reduce.Float32, reduce.Sum, []uint64{0x4b800000, 0x3f800000, 0x3f800000}, 0x4b800000},
		{"65504 + 8 stays finite", reduce.Float16, reduce.Sum, []uint64{0x7bff, 0x4800}, 0x7bff},
		{"65504 + 16 overflows", reduce.Float16, reduce.Sum, []uint64{0x7bff, 0x4c00}, 0x7c00},
		{"an average divides the wide sum", reduce.Float16, reduce.Avg, []uint64{0x7bff, 0x7bff}, 0x7bff},
		{"denormals add", reduce.Float16, reduce.Sum, []uint64{0x03ff, 0x0001}, 0x0400},
		{"underflow keeps the sign", reduce.Float8E4M3, reduce.Prod, []uint64{0x81, 0x01}, 0x80},
		{"E4M3 saturates", reduce.Float8E4M3, reduce.Sum, []uint64{0xfe, 0xfe}, 0xfe},
		{"E4M3 1.5 * 2", reduce.Float8E4M3, reduce.Prod, []uint64{0x3c, 0x40}, 0x44},
		{"E5M2 infinity saturates", reduce.Float8E5M2, reduce.Max, []uint64{0x7c}, 0x7b},
		{"FNUZ 1.5 * 2", reduce.Float8E4M3FNUZ, reduce.Prod, []uint64{0x44, 0x48}, 0x4c},
		{"FNUZ saturates", reduce.Float8E5M2FNUZ, reduce.Sum, []uint64{0xff, 0xff}, 0xff},
		{"FNUZ underflow loses the sign", reduce.Float8E4M3FNUZ, reduce.Prod, []uint64{0x81, 0x01}, 0},
		{"FNUZ NaN", reduce.Float8E5M2FNUZ, reduce.Sum, []uint64{0x40, 0x80}, 0x80},
		{"opposite infinities", reduce.Float8E5M2, reduce.Sum, []uint64{0x7c, 0xfc}, 0x7f},
		{"a lone NaN turns canonical", reduce.Float32, reduce.Sum, []uint64{0xff800001}, 0x7fffffff},
		{"max ignores NaN", reduce.BFloat16, reduce.Max, []uint64{0x7fc1, 0xbf80, 0xffff}, 0xbf80},
		{"max prefers +0", reduce.Float16, reduce.Max, []uint64{0x8000, 0, 0x8000}, 0},
		{"min prefers -0", reduce.Float64, reduce.Min, []uint64{0, 1 << 63, 0}, 1 << 63},
		{"an average wraps first", reduce.Int8, reduce.Avg, []uint64{100, 101}, 0x100 - 27},
		{"an unsigned average", reduce.Uint8, reduce.Avg, []uint64{100, 101}, 100},
		{"signed max", reduce.Int32, reduce.Max, []uint64{0xffffffff, 1}, 1},
		{"unsigned max", reduce.Uint32, reduce.Max, []uint64{0xffffffff, 1}, 0xffffffff},
	} {
		var inputs [][]byte
		for _, code := range c.inputs {
			inputs = append(inputs, element(c.typ, code))
		}
		if got := load(Reduce(c.typ, c.op, inputs), c.typ.Size(), 0); got != c.want {
			t.Errorf("%s: %v %v of %#x = %#x, want %#x", c.name, c.typ, c.op, c.inputs, got, c.want)
		}
	}
}

// reduceInRandomTree rounds to t after every step.
func reduceInRandomTree(rng *rand.Rand, t reduce.Type, op reduce.Op, inputs [][]byte) []byte {
	parts := slices.Clone(inputs)
	for len(parts) > 1 {
		rng.Shuffle(len(parts), func(a, b int) { parts[a], parts[b] = parts[b], parts[a] })
		parts[1] = Reduce(t, op, parts[:2])
		parts = parts[1:]
	}
	return parts[0]
}

func TestExactInputsReduceAlikeInAnyOrder(t *testing.T) {
	const count = 200
	rng := rand.New(rand.NewPCG(1, 2))
	for typ := range reduce.NumTypes {
		for op := range reduce.NumOps {
			if !op.AppliesTo(typ) {
				continue
			}
			for _, ranks := range []int{1, 2, 3, 8, 64} {
				inputs := Exact(rng, typ, op, ranks, count)
				step := op
				if op == reduce.Avg {
					step = reduce.Sum
				}
				want := Reduce(typ, step, inputs)
				if !bytes.Equal(reduceInRandomTree(rng, typ, step, inputs), want) {
					t.Errorf("%v %v over %d ranks depends on the order", typ, op, ranks)
				}
				// One rank in many seldom holds the extreme.
				selects := op == reduce.Min || op == reduce.Max
				if ranks > 1 && (!selects || ranks <= 8) && bytes.Equal(Reduce(typ, step, inputs[1:]), want) {
					t.Errorf("%v %v over %d ranks hides a missing rank", typ, op, ranks)
				}
			}
		}
	}
}

func TestWildReachesEveryKindOfFloat(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for typ := reduce.Float16; typ < reduce.NumTypes; typ++ {
		f := formats[typ]
		seen := map[string]bool{"infinity": !f.hasInfinity, "NaN": false, "-0": f.fnuz, "denormal": false, "largest": false}
		for range 20 {
			buffer := Wild(rng, typ, 500)
			for i := range 500 {
				switch code := load(buffer, typ.Size(), i); {
				case math.IsNaN(f.decode(code)):
					seen["NaN"] = true
				case math.IsInf(f.decode(code), 0):
					seen["infinity"] = true
				case code == f.signBit():
					seen["-0"] = true
				case code > 0 && code < 1<<f.mantissaBits:
					seen["denormal"] = true
				case code == f.largestCode:
					seen["largest"] = true
				}
			}
		}
		for kind, found := range seen {
			if !found {
				t.Errorf("%v: no %s", typ, kind)
			}
		}
	}
}
