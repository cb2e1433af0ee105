package reduce

import (
	"testing"
	"unsafe"
)

// The tests are in package reduce_test because the oracle imports this package.

// InstructionSet lets a test use a level other than the active one.
type InstructionSet struct{ level level }

func (s InstructionSet) String() string { return s.level.String() }

func (s InstructionSet) Kernel(t Type, op Op) *Kernel {
	k := newKernel(t, op, s.level)
	return &k
}

func (s InstructionSet) Scale(t Type, dst, src, scalar unsafe.Pointer, bytes int) {
	s.Kernel(t, Prod).runWithScalar(dst, src, scalar, bytes)
}

func (s InstructionSet) Copy(dst, src unsafe.Pointer, bytes int) {
	s.level.copy(dst, src, bytes, cached)
}

func (s InstructionSet) CopyStreaming(dst, src unsafe.Pointer, bytes int) {
	s.level.copy(dst, src, bytes, streaming)
}

func (s InstructionSet) Take(dst, src unsafe.Pointer, bytes int) {
	s.level.copy(dst, src, bytes, taking)
}

func (s InstructionSet) Trade(dst, slot, src unsafe.Pointer, bytes int) {
	s.level.trade(dst, slot, src, bytes, cached)
}

func (s InstructionSet) TradeStreaming(dst, slot, src unsafe.Pointer, bytes int) {
	s.level.trade(dst, slot, src, bytes, streaming)
}

// OfferedSets returns the levels that this CPU and build can run, whatever SHOAL_SIMD says.
func OfferedSets() (sets []InstructionSet) {
	for l := range bestLevel() + 1 {
		sets = append(sets, InstructionSet{l})
	}
	return sets
}

// ForEachSet runs test once for each level, as a subtest that is skipped if the level is not offered.
func ForEachSet(t *testing.T, test func(*testing.T, InstructionSet)) {
	t.Helper()
	t.Logf("running at levels %v", OfferedSets())
	for l := range level(len(levelNames)) {
		t.Run(l.String(), func(t *testing.T) {
			if l > bestLevel() {
				t.Skipf("this CPU and build offer at most %v", bestLevel())
			}
			test(t, InstructionSet{l})
		})
	}
}

func (s InstructionSet) NormaliseRow(w *Normaliser, n *Norm, out, scales, sums, weights unsafe.Pointer, row int) {
	w.row(s.level.rowRoutines(n.Type, n.Out), n, out, scales, sums, weights, row)
}
