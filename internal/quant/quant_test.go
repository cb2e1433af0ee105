package quant

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"pgregory.net/rapid"

	"github.com/shoal/shoal/internal/fpenv/fpenvtest"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/reduce"
)

var (
	allFormats = []Format{FP8, Int8, Int6, Int4}
	types      = []reduce.Type{reduce.Float32, reduce.BFloat16, reduce.Float16}
)

func newCodec(f Format, t reduce.Type, set *routines) *Codec {
	c := new(Codec)
	c.Reset(f, t)
	c.routines = set
	return c
}

const guardBytes, guardByte = 64, 0xa5

// guarded returns room with a guard behind it, in its capacity.
func guarded(length int) []byte { return bytes.Repeat([]byte{guardByte}, length+guardBytes)[:length] }

func start(data []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(data)) }

func encoded(c *Codec, elements []byte, count int) []byte {
	message := guarded(c.message.format().WireBytes(count))
	c.Convert(Message(start(message)), Elements(start(elements)), count)
	return message
}

// drawElements gives each block a size of its own, from zero and the denormals to NaN.
func drawElements(rng *rand.Rand, t reduce.Type, count int) []byte {
	data, size := guarded(count*t.Size()), 0.0
	for i := range count {
		if i%BlockLength == 0 {
			size = math.Ldexp(1, []int{rng.IntN(290) - 160, rng.IntN(44) - 28}[rng.IntN(2)])
		}
		x := size * rng.NormFloat64()
		switch kind := rng.IntN(400); {
		case kind == 0:
			x = []float64{math.NaN(), math.Inf(1), math.Inf(-1), math.MaxFloat32, -65504}[rng.IntN(5)]
		case kind < 20:
			x *= 0
		case kind < 100:
			x = math.Ldexp(x, -rng.IntN(22))
		}
		reduce.Encode(t, unsafe.Pointer(&data[i*t.Size()]), x)
	}
	return data
}

// outputs returns all that a codec makes of some terms, guards included.
func outputs(c *Codec, inputs [][]byte, count, divisor int) (results [][]byte) {
	terms := make([]Operand, len(inputs))
	for i, input := range inputs {
		message, decoded := encoded(c, input, count), guarded(len(input))
		c.Convert(Elements(start(decoded)), Message(start(message)), count)
		results, terms[i] = append(results, message, decoded), Message(start(message))
	}
	own := count % len(inputs)
	terms[own] = Elements(start(inputs[own]))
	message, elements := guarded(c.message.format().WireBytes(count)), guarded(len(inputs[0]))
	c.Sum(Message(start(message)), terms, count, divisor)
	c.Sum(Elements(start(elements)), terms, count, divisor)
	return append(results, message, elements)
}

func TestSIMDAgreesWithPortable(t *testing.T) {
	if active == &portable {
		t.Skip("this CPU, build or SHOAL_SIMD offers no SIMD")
	}
	rapid.Check(t, func(t *rapid.T) {
		count, divisor := rapid.IntRange(0, 5000).Draw(t, "count"), rapid.IntRange(0, 3).Draw(t, "divisor")
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		for _, typ := range types {
			inputs := make([][]byte, 1+rng.IntN(4))
			for i := range inputs {
				inputs[i] = drawElements(rng, typ, count)
			}
			for _, f := range allFormats {
				want := outputs(newCodec(f, typ, &portable), inputs, count, divisor)
				for i, got := range outputs(newCodec(f, typ, active), inputs, count, divisor) {
					if !bytes.Equal(got, want[i]) || bytes.Count(got[len(got):cap(got)], []byte{guardByte}) < guardBytes {
						t.Fatalf("%v as %v: output %d differs, or overran", typ, f, i)
					}
				}
			}
		}
	})
}

func TestTheThreadsFloatingPointStateChangesNothing(t *testing.T) {
	const count = 3001
	rng := rand.New(rand.NewPCG(17, 17))
	fpenvtest.InEachState(t, func(t *testing.T, under func(func())) {
		for _, typ := range types {
			inputs := [][]byte{drawElements(rng, typ, count), drawElements(rng, typ, count), drawElements(rng, typ, count)}
			for _, f := range allFormats {
				for _, set := range []*routines{&portable, active} {
					var got [][]byte
					under(func() { got = outputs(newCodec(f, typ, set), inputs, count, 3) })
					if !slices.EqualFunc(got, outputs(newCodec(f, typ, set), inputs, count, 3), bytes.Equal) {
						t.Errorf("%v as %v differs", typ, f)
					}
				}
			}
		}
	})
}

func TestOneRoundingKeepsItsBound(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		f, count := rapid.SampledFrom(allFormats).Draw(t, "format"), rapid.IntRange(1, 3000).Draw(t, "count")
		input := drawElements(rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0)), reduce.Float32, count)
		c, values, results := newCodec(f, reduce.Float32, active), unsafe.Slice((*float32)(start(input)), count), make([]float32, count)
		c.Convert(Elements(unsafe.Pointer(&results[0])), Message(start(encoded(c, input, count))), count)
		for i, x := range values {
			largest, first, got := 0.0, i-i%BlockLength, float64(results[i])
			for _, neighbour := range values[first:min(count, first+BlockLength)] {
				largest = max(largest, math.Abs(float64(neighbour)))
			}
			var good bool
			switch {
			case !(largest <= math.MaxFloat32):
				good = math.IsNaN(got)
			case x == 0:
				good = got == 0
			case f != FP8 && largest > math.MaxFloat32/2 && math.IsInf(got, 0):
				good = true
			default:
				good = math.Abs(got-float64(x)) <= f.Bound(math.Abs(float64(x)), largest, 1)
			}
			if !good {
				t.Fatalf("element %d, %g beside %g, became %g", i, x, largest, got)
			}
		}
	})
}

// Other versions of Shoal, and other devices, must be able to read what this one writes.
func TestWireFormat(t *testing.T) {
	values := []float32{3, -1.5, 0, 0x1p-12}
	for f, want := range [][]byte{FP8: {0x78, 0xf0, 0, 0x0b, 32: 0x40, 0x3c}, Int8: {127, 0xc1, 0, 0, 32: 0xc2, 0x3c}} {
		input := unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), 4*len(values))
		if got := encoded(newCodec(Format(f), reduce.Float32, active), input, len(values)); !bytes.Equal(got, want) {
			t.Errorf("%v: got %x, want %x", Format(f), got, want)
		}
	}
}

func TestWireFormatOfShortCodes(t *testing.T) {
	for f, c := range map[Format]struct {
		largest float32
		want    []byte
	}{
		Int6: {31, []byte{0x2f, 0xd0, 9: 0x0f, 16: 0x01, 32: 0x01, 0x3c, 40: 0x02, 48: 0x80, 0x3f, 0x80, 0x3f}},
		Int4: {7, []byte{0x27, 0xd0, 9: 0x0f, 16: 0x09, 32: 0x80, 0x3f, 0x80, 0x3f}},
	} {
		values := [2 * BlockLength]float32{0: c.largest, 9: -1, 16: 2, 17: -3, 32: -c.largest}
		got := encoded(newCodec(f, reduce.Float32, active), memory.Bytes(values[:]), len(values))
		if !bytes.Equal(got, c.want) {
			t.Errorf("%v: got %x, want %x", f, got, c.want)
		}
	}
}

// BenchmarkCodec counts the elements' bytes. The small size stays in the cache.
func BenchmarkCodec(b *testing.B) {
	for _, length := range []int{256 << 10, 64 << 20} {
		measure := func(name string, work func()) {
			b.Run(fmt.Sprintf("%dKiB/%s", length>>10, name), func(b *testing.B) {
				b.SetBytes(int64(length))
				for b.Loop() {
					work()
				}
			})
		}
		input, output := guarded(length), guarded(length)
		measure("memcpy", func() { copy(output, input) })
		measure("streaming-copy", func() { reduce.CopyStreaming(start(output), start(input), length) })
		for _, t := range types {
			count := length / t.Size()
			for i := range count {
				reduce.Encode(t, unsafe.Pointer(&input[i*t.Size()]), rand.NormFloat64())
			}
			for _, f := range allFormats {
				c, message := newCodec(f, t, active), Message(start(guarded(f.WireBytes(count))))
				c.Convert(message, Elements(start(input)), count)
				measure(fmt.Sprintf("encode/%v/%v", t, f), func() { c.Convert(message, Elements(start(input)), count) })
				measure(fmt.Sprintf("decode/%v/%v", t, f), func() { c.Convert(Elements(start(output)), message, count) })
			}
		}
	}
}
