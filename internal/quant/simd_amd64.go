//go:build !purego

package quant

import "github.com/shoal/shoal/internal/reduce"

// There is no AVX-512 set: a block is four AVX2 vectors, and with those memory is already the limit.
var avx2 = routines{
	convert: func(to, from run, blocks int) {
		packed := &from
		if to.layout.packed() {
			packed = &to
		}
		convertAVX2[to.layout][from.layout](to.data, from.data, packed.tops, packed.scales, blocks)
	},
	add: func(to, from run, blocks int) {
		addAVX2[from.layout](to.data, from.data, from.tops, from.scales, blocks)
	},
}

var active = func() *routines {
	if reduce.Level() == "portable" {
		return &portable
	}
	return &avx2
}()
