package reduce_test

import (
	"bytes"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"pgregory.net/rapid"

	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/reduce"
)

func everyKernel() iter.Seq2[reduce.Type, reduce.Op] {
	return func(yield func(reduce.Type, reduce.Op) bool) {
		for typ := range reduce.NumTypes {
			for op := range reduce.NumOps {
				if op.AppliesTo(typ) && !yield(typ, op) {
					return
				}
			}
		}
	}
}

func wildInputs(rng *rand.Rand, typ reduce.Type, sources, count int) [][]byte {
	inputs := make([][]byte, sources)
	for i := range inputs {
		inputs[i] = oracle.Wild(rng, typ, count)
	}
	return inputs
}

func drawRNG(t *rapid.T) *rand.Rand { return rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0)) }

func TestRunMatchesOracle(t *testing.T) {
	reduce.ForEachSet(t, func(t *testing.T, set reduce.InstructionSet) {
		for typ, op := range everyKernel() {
			t.Run(fmt.Sprint(typ, "/", op), rapid.MakeCheck(func(t *rapid.T) { checkRun(t, set, typ, op) }))
		}
	})
}

// checkRun varies the length, the alignments, the numbers of buffers and which destinations are sources.
func checkRun(t *rapid.T, set reduce.InstructionSet, typ reduce.Type, op reduce.Op) {
	few := rapid.IntRange(1, 4)
	listLength := rapid.OneOf(few, few, few, rapid.IntRange(5, 70))
	rng := drawRNG(t)
	sources := listLength.Draw(t, "sources")
	byteLimit := rapid.SampledFrom([]int{16, 100, 400, 1200}).Draw(t, "byte limit")
	if sources > 8 {
		byteLimit = min(byteLimit, 400) // the oracle's time grows with both
	}
	inputs := wildInputs(rng, typ, sources, rng.IntN(1+byteLimit/typ.Size()))
	want := oracle.Reduce(typ, op, inputs)

	var buffers []guarded
	var srcs, dsts []unsafe.Pointer
	expected := slices.Clone(inputs)
	for i, input := range inputs {
		buffers = append(buffers, newGuarded(input, rng.IntN(64)))
		srcs = append(srcs, buffers[i].pointer())
	}
	for range listLength.Draw(t, "destinations") {
		i := rng.IntN(len(inputs))
		if inPlace := rng.IntN(2) == 0; !inPlace {
			i = len(buffers)
			buffers = append(buffers, newGuarded(make([]byte, len(want)), rng.IntN(64)))
			expected = append(expected, nil)
		}
		dsts = append(dsts, buffers[i].pointer())
		expected[i] = want
	}

	set.Kernel(typ, op).Run(dsts, srcs, len(want), len(srcs))
	for i, buffer := range buffers {
		buffer.expect(t, typ, expected[i])
	}
}

func TestRunStaysInsideBuffersOfEveryLength(t *testing.T) {
	const longest = 600 // bytes: twice the longest stride, and a tail
	pages := [][]byte{fencedPage(t), fencedPage(t), fencedPage(t)}
	rng := rand.New(rand.NewPCG(1, 1))
	reduce.ForEachSet(t, func(t *testing.T, set reduce.InstructionSet) {
		for typ, op := range everyKernel() {
			inputs := wildInputs(rng, typ, 2, longest/typ.Size())
			want := oracle.Reduce(typ, op, inputs)
			for size := 0; size <= longest; size += typ.Size() {
				for _, start := range []int{0, len(pages[0]) - size} {
					a, b, dst := pages[0][start:][:size], pages[1][start:][:size], pages[2][start:][:size]
					copy(a, inputs[0])
					copy(b, inputs[1])
					clear(dst)
					set.Kernel(typ, op).Run(pointers(dst), pointers(a, b), size, 2)
					expectElements(t, typ, dst, want[:size], a, b)
				}
			}
		}
	})
}

// Sums prefetch only while a few KiB remain, which the other tests' buffers are too short for.
func TestLongSums(t *testing.T) {
	rng := rand.New(rand.NewPCG(5, 5))
	for typ := range reduce.NumTypes {
		for sources := 1; sources <= 3; sources++ {
			expectAtEveryLevel(t, fmt.Sprint(sources), typ, reduce.Sum, wildInputs(rng, typ, sources, 5000/typ.Size())...)
		}
	}
}

func TestAverageHonoursItsDivisor(t *testing.T) {
	const count = 301
	rng := rand.New(rand.NewPCG(2, 2))
	reduce.ForEachSet(t, func(t *testing.T, set reduce.InstructionSet) {
		for typ := range reduce.NumTypes {
			inputs := wildInputs(rng, typ, 2, count)
			got := make([]byte, len(inputs[0]))
			set.Kernel(typ, reduce.Avg).Run(pointers(got), pointers(inputs...), len(got), 0)
			expectElements(t, typ, got, oracle.Reduce(typ, reduce.Sum, inputs), inputs...)

			// The oracle divides by the number of inputs, so it gets extra ones that change no sum: 0, or -0.0.
			zeros := make([]byte, len(got))
			for i := 0; typ.IsFloat() && !typ.IsFNUZ() && i < count; i++ {
				zeros[(i+1)*typ.Size()-1] = 0x80
			}
			for _, divisor := range []int{3, 100, 300} {
				padded := slices.Concat(inputs, slices.Repeat([][]byte{zeros}, divisor-len(inputs)))
				set.Kernel(typ, reduce.Avg).Run(pointers(got), pointers(inputs...), len(got), divisor)
				expectElements(t, typ, got, oracle.Reduce(typ, reduce.Avg, padded), inputs...)
			}
		}
	})
}

func TestScaleMatchesOracle(t *testing.T) {
	reduce.ForEachSet(t, func(t *testing.T, set reduce.InstructionSet) {
		for typ := range reduce.NumTypes {
			t.Run(typ.String(), rapid.MakeCheck(func(t *rapid.T) {
				rng := drawRNG(t)
				input := oracle.Wild(rng, typ, rapid.IntRange(0, 2500/typ.Size()).Draw(t, "count"))
				scalar := oracle.Wild(rng, typ, 1)
				src := newGuarded(input, rng.IntN(64))
				dst := src
				if !rapid.Bool().Draw(t, "in place") {
					dst = newGuarded(make([]byte, len(input)), rng.IntN(64))
				}
				set.Scale(typ, dst.pointer(), src.pointer(), pointer(scalar), len(input))
				dst.expect(t, typ, oracle.Scale(typ, input, scalar))
			}))
		}
	})
}

func TestKernelForExistsWhereTheOpApplies(t *testing.T) {
	for typ := range reduce.NumHostTypes + 1 {
		for op := range reduce.NumOps + 1 {
			want := typ < reduce.NumHostTypes && op.AppliesTo(typ)
			if got := reduce.KernelFor(typ, op) != nil; got != want {
				t.Errorf("KernelFor(%v, %v) exists: %v, want %v", typ, op, got, want)
			}
		}
	}
}

func TestEmptyBuffersMayBeNil(t *testing.T) {
	reduce.ForEachSet(t, func(_ *testing.T, set reduce.InstructionSet) {
		for typ, op := range everyKernel() {
			set.Kernel(typ, op).Run([]unsafe.Pointer{nil}, []unsafe.Pointer{nil, nil}, 0, 2)
		}
		set.Copy(nil, nil, 0)
		set.CopyStreaming(nil, nil, 0)
	})
}

// The buffers are declared inside the measured function, so one that escaped would count as well.
func TestNothingAllocatesOrEscapes(t *testing.T) {
	reduce.ForEachSet(t, func(t *testing.T, set reduce.InstructionSet) {
		for typ, op := range everyKernel() {
			kernel := set.Kernel(typ, op)
			allocations := testing.AllocsPerRun(5, func() {
				var a, b [1000]byte
				list := []unsafe.Pointer{unsafe.Pointer(&a), unsafe.Pointer(&b)}
				kernel.Run(list, list, len(a), 2)
				reduce.Scale(typ, list[0], list[0], list[1], len(a))
				reduce.Copy(list[0], list[1], len(a))
				reduce.CopyStreaming(list[0], list[1], len(a))
				reduce.Encode(typ, list[0], reduce.Decode(typ, list[1]))
			})
			if allocations != 0 {
				t.Errorf("%v %v: %v allocations", typ, op, allocations)
			}
		}
	})
}

func TestCopy(t *testing.T) {
	reduce.ForEachSet(t, func(t *testing.T, set reduce.InstructionSet) {
		rng := rand.New(rand.NewPCG(3, 3))
		page := fencedPage(t)
		copy(page, oracle.Wild(rng, reduce.Uint8, len(page)))
		for _, copyBytes := range []func(dst, src unsafe.Pointer, bytes int){set.Copy, set.CopyStreaming, set.Take} {
			for size := range 2500 {
				for _, src := range [][]byte{page[:size], page[len(page)-size:]} {
					dst := newGuarded(bytes.Repeat([]byte{guardValue}, size), rng.IntN(64))
					copyBytes(dst.pointer(), pointer(src), size)
					dst.expect(t, reduce.Uint8, src)
				}
			}
		}
	})
}

func TestTrade(t *testing.T) {
	reduce.ForEachSet(t, func(t *testing.T, set reduce.InstructionSet) {
		rng, page := rand.New(rand.NewPCG(5, 6)), fencedPage(t)
		copy(page, oracle.Wild(rng, reduce.Uint8, len(page)))
		for _, trade := range []func(dst, slot, src unsafe.Pointer, bytes int){set.Trade, set.TradeStreaming} {
			for size := 0; size <= len(page); size += 1 + size/16 {
				src, held := page[len(page)-size:], oracle.Wild(rng, reduce.Uint8, size)
				dst, slot := newGuarded(make([]byte, size), size%64), newGuarded(held, size%7)
				trade(dst.pointer(), slot.pointer(), pointer(src), size)
				dst.expect(t, reduce.Uint8, held)
				slot.expect(t, reduce.Uint8, src)
			}
		}
	})
}
