//go:build (amd64 || arm64) && !purego

package reduce

import "unsafe"

// averageIntegers sums with vectors, and leaves the division, for which they have no instruction, to Go.
func (k *Kernel) averageIntegers(dsts, srcs []unsafe.Pointer, bytes, divisor int) {
	k.run(dsts[:1], srcs, bytes, 0)
	k.runPortable(dsts, dsts[:1], bytes, divisor)
}
