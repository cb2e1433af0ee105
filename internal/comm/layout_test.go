package comm

import (
	"math"
	"testing"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

func TestSlicesFitEveryDomainAndFillAnAdapter(t *testing.T) {
	for _, ranks := range []int{2, 3, 9, 64, 256, 2000} {
		for _, each := range []int{1, 2, 8, 16, 64} {
			l := layout{budget: hostBudget, maxSliceBytes: math.MaxInt}
			for rank := range ranks {
				l.domains = append(l.domains, rank/each)
			}
			slices := l.sliceBytes()
			if ranks > each && each <= 16 && slices[plan.Simple] < 128<<10 {
				t.Errorf("%d ranks, %d to a host: frames of %d bytes", ranks, each, slices[plan.Simple])
			}
			for _, size := range l.sizes() {
				geometry := l.geometry(size)
				for protocol := plan.LL; protocol <= plan.Simple; protocol++ {
					if bytes := slices[protocol]; bytes <= 0 || bytes%call.ChunkAlignment != 0 || size > 1 && bytes > geometry.Capacity(protocol) {
						t.Errorf("%d ranks, %d to a host: %v has slices of %d bytes", ranks, each, protocol, bytes)
					}
				}
				if scratch := geometry.RankBytes(); scratch > 64<<20 {
					t.Errorf("%d ranks, %d to a host: %d bytes of scratch", ranks, each, scratch)
				}
			}
		}
	}
}
