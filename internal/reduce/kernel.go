package reduce

import (
	"unsafe"

	"github.com/shoal/shoal/internal/fpenv"
)

//go:generate go run -C gen . -dir ..

// Kernel reduces one type with one op. It is immutable, so any number of goroutines may share it.
type Kernel struct {
	typ     Type
	op      Op // never Avg, which is Sum with average set
	average bool
	level   level
}

var kernels = func() (table [NumHostTypes][NumOps]Kernel) {
	for t := range NumHostTypes {
		for op := range NumOps {
			l := activeLevel
			if t.Size() >= 4 && op == Sum {
				l = movingLevel
			}
			table[t][op] = newKernel(t, op, l)
		}
	}
	return table
}()

func newKernel(t Type, op Op, l level) Kernel {
	if t.IsFNUZ() || t >= NumTypes {
		l = portable // these are too rare on the host to have assembly
	}
	if op == Avg {
		return Kernel{typ: t, op: Sum, average: true, level: l}
	}
	return Kernel{typ: t, op: op, level: l}
}

// KernelFor returns the kernel that applies op to elements of type t, or nil if there is none.
func KernelFor(t Type, op Op) *Kernel {
	if t >= NumHostTypes || !op.AppliesTo(t) {
		return nil
	}
	return &kernels[t][op]
}

// Run combines srcs, in order and rounding once, and writes the result to every one of dsts.
//
// Both lists hold at least one buffer of the given length, which is a multiple of the element size.
// Buffers need no alignment. A destination may be exactly one of the sources; no other overlap is allowed.
// Avg divides the sum by divisor, and is a plain sum if divisor is 0; other ops ignore divisor.
// The thread's floating-point state makes no difference.
func (k *Kernel) Run(dsts, srcs []unsafe.Pointer, bytes, divisor int) {
	if !k.average {
		divisor = 0
	}
	before := fpenv.Default()
	k.run(dsts, srcs, bytes, divisor)
	before.Restore()
}

// Scale sets dst[i] = src[i] * *scalar, all of type t, with the arithmetic of Prod. dst may equal src.
func Scale(t Type, dst, src, scalar unsafe.Pointer, bytes int) {
	kernels[t][Prod].runWithScalar(dst, src, scalar, bytes)
}

// runWithScalar combines src with a second source in which every element is *scalar.
func (k *Kernel) runWithScalar(dst, src, scalar unsafe.Pointer, bytes int) {
	var repeated [1024]byte
	filled := copy(repeated[:], unsafe.Slice((*byte)(scalar), k.typ.Size()))
	for filled < min(bytes, len(repeated)) {
		filled += copy(repeated[filled:], repeated[:filled])
	}
	for offset := 0; offset < bytes; offset += len(repeated) {
		dsts := [...]unsafe.Pointer{unsafe.Add(dst, offset)}
		srcs := [...]unsafe.Pointer{unsafe.Add(src, offset), unsafe.Pointer(&repeated)}
		k.Run(dsts[:], srcs[:], min(bytes-offset, len(repeated)), 0)
	}
}
