package kernels

import (
	"math"

	"github.com/shoal/shoal/internal/plan"
)

// Post announces the message with the given sequence number, as post_header does in a kernel.
func (f *Fifo) Post(sequence uint32, signature uint64) {
	h, stamp := &f.Headers[sequence%plan.Depth], uint64(sequence+1)<<32
	h.Word[0].Store(stamp | signature&math.MaxUint32)
	h.Word[1].Store(stamp | signature>>32)
}

// Poll returns the message with the given sequence number, if a kernel has published it.
func (f *Fifo) Poll(sequence uint32) (signature uint64, bytes int, ok bool) {
	h := &f.Headers[sequence%plan.Depth]
	low, high := h.Word[0].Load(), h.Word[1].Load()
	if uint32(low>>32) != sequence+1 || uint32(high>>32) != sequence+1 {
		return 0, 0, false
	}
	return high<<32 | low&math.MaxUint32, int(h.Note[0]), true
}
