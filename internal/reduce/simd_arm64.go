//go:build !purego

package reduce

import "unsafe"

const neon = portable + 1

var levelNames = [...]string{portable: "portable", neon: "neon"}

// Every arm64 CPU that Go supports has NEON.
func bestLevel() level { return neon }

func (k *Kernel) run(dsts, srcs []unsafe.Pointer, bytes, divisor int) {
	_, _ = dsts[0], srcs[0] // the assembly reads these unchecked
	switch {
	case k.level == portable || !k.hasNEON():
		k.runPortable(dsts, srcs, bytes, divisor)
	case divisor > 1 && !k.typ.IsFloat():
		k.averageIntegers(dsts, srcs, bytes, divisor)
	default:
		k.runNEON(dsts, srcs, 0, bytes, divisor)
	}
}

// hasNEON is false for the 8-bit floats and for products of 64-bit integers.
func (k *Kernel) hasNEON() bool {
	if k.typ.IsFloat() {
		return k.typ.Size() > 1
	}
	return k.op != Prod || k.typ.Size() < 8
}
