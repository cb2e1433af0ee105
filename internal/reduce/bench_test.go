package reduce_test

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/reduce"
)

// BenchmarkSum writes two destinations. Its rate counts the bytes of one buffer.
func BenchmarkSum(b *testing.B) {
	types := []reduce.Type{reduce.Float32, reduce.BFloat16, reduce.Float16, reduce.Float8E4M3, reduce.Int32}
	shapes := []struct{ sources, size int }{{2, 8}, {2, 4 << 10}, {2, 64 << 10}, {4, 16 << 10}, {8, 16 << 10}}
	for _, set := range reduce.OfferedSets() {
		for _, typ := range types {
			for _, shape := range shapes {
				b.Run(fmt.Sprintf("%v/%v/%dx%dB", set, typ, shape.sources, shape.size), func(b *testing.B) {
					rng := rand.New(rand.NewPCG(1, 1))
					var buffers []unsafe.Pointer
					for _, input := range oracle.Exact(rng, typ, reduce.Sum, shape.sources+2, shape.size/typ.Size()) {
						buffers = append(buffers, newGuarded(input, 0).pointer())
					}
					kernel := set.Kernel(typ, reduce.Sum)
					b.SetBytes(int64(shape.size))
					for b.Loop() {
						kernel.Run(buffers[:2], buffers[2:], shape.size, 0)
					}
				})
			}
		}
	}
}

// BenchmarkCopyBetweenCores times a piece's way into a shared buffer and, on another core, out of it.
// The portable level is the built-in copy.
func BenchmarkCopyBetweenCores(b *testing.B) {
	if runtime.GOMAXPROCS(0) < 2 {
		b.Skip("needs two cores")
	}
	for _, size := range []int{4 << 10, 16 << 10, 64 << 10} {
		for _, set := range reduce.OfferedSets() {
			b.Run(fmt.Sprintf("%dB/%v", size, set), func(b *testing.B) {
				buffer := func() unsafe.Pointer { return newGuarded(make([]byte, size), 0).pointer() }
				src, shared, dst := buffer(), buffer(), buffer()
				var turn atomic.Int64
				takeTurns := func(first int64, to, from unsafe.Pointer) {
					for mine := first; mine < 2*int64(b.N); mine += 2 {
						for turn.Load() != mine {
							continue
						}
						set.Copy(to, from, size)
						turn.Add(1)
					}
				}
				b.SetBytes(int64(size))
				var reader sync.WaitGroup
				reader.Go(func() { takeTurns(1, dst, shared) })
				takeTurns(0, shared, src)
				reader.Wait()
			})
		}
	}
}
