package shoal_test

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/shoal/shoal"
)

// With one rank this times the path of a call alone. bench/ has the comparisons that count.
func BenchmarkAllReduce(b *testing.B) {
	for _, ranks := range []int{1, 2} {
		for _, count := range []int{2, 256, 4096} {
			b.Run(fmt.Sprintf("ranks=%d/bytes=%d", ranks, 4*count), func(b *testing.B) { timeAllReduce(b, ranks, count) })
		}
	}
}

func timeAllReduce(b *testing.B, ranks, count int) {
	ctx := context.Background()
	comms, err := shoal.Local(ctx, ranks)
	if err != nil {
		b.Fatal(err)
	}
	b.ReportAllocs()
	b.ResetTimer()
	var running sync.WaitGroup
	for _, comm := range comms {
		defer comm.Close()
		running.Go(func() {
			dst, src := shoal.Slice(make([]float32, count)), shoal.Slice(make([]float32, count))
			for range b.N {
				if err := comm.AllReduce(ctx, dst, src, shoal.Sum); err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	running.Wait()
	b.StopTimer()
}
