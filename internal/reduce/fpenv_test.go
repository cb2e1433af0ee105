package reduce_test

import (
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/shoal/shoal/internal/fpenv/fpenvtest"
	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/reduce"
)

func TestTheThreadsFloatingPointStateChangesNothing(t *testing.T) {
	const count = 700
	rng := rand.New(rand.NewPCG(17, 17))
	fpenvtest.InEachState(t, func(t *testing.T, under func(func())) {
		reduce.ForEachSet(t, func(t *testing.T, set reduce.InstructionSet) {
			for typ, op := range everyKernel() {
				if !typ.IsFloat() {
					continue
				}
				inputs := wildInputs(rng, typ, 3, count)
				got := make([]byte, len(inputs[0]))
				under(func() { set.Kernel(typ, op).Run(pointers(got), pointers(inputs...), len(got), len(inputs)) })
				expectElements(t, typ, got, oracle.Reduce(typ, op, inputs), inputs...)
				if op != reduce.Prod {
					continue
				}
				want, scalar := make([]byte, len(got)), unsafe.Pointer(&inputs[1][0])
				set.Scale(typ, pointers(want)[0], pointers(inputs[0])[0], scalar, len(got))
				under(func() { set.Scale(typ, pointers(got)[0], pointers(inputs[0])[0], scalar, len(got)) })
				expectElements(t, typ, got, want, inputs[0])
			}
		})
	})
}
