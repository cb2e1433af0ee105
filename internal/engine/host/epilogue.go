package host

import (
	"unsafe"

	"github.com/shoal/shoal/internal/reduce"
)

// epilogueRun runs an all-reduce, whose runner has added any residual, and then its epilogue, a row at a time.
type epilogueRun struct {
	sums runner // nil once they are complete
	row  int
}

func (r *epilogueRun) start(sums runner) runner {
	*r = epilogueRun{sums: sums}
	return r
}

func (r *epilogueRun) advance(t *Task) bool {
	if r.sums != nil && !r.sums.advance(t) {
		return false
	}
	r.sums, t.obstacles = nil, [Workers]obstacle{}
	rows, rowBytes := t.Rows()
	last := min(rows, r.row+max(1, burst*shortSliceBytes/rowBytes))
	if t.Epilogue.Normalises() {
		for norm := t.Norm(); r.row < last; r.row++ {
			t.engine.normaliser.Row(&norm, t.Out.Host, t.Scales.Host, t.Dst.Host, t.Weight.Host, r.row)
		}
	} else if r.row < last {
		offset, bytes := r.row*rowBytes, min(last*rowBytes, t.Dst.Bytes)-r.row*rowBytes
		terms := [...]unsafe.Pointer{at(&t.Dst, offset, bytes), at(&t.Addend, offset, bytes)}
		reduce.KernelFor(t.Type, t.Op).Run(terms[:1], terms[:], bytes, 0)
	}
	r.row = last
	t.advanced()
	return r.row == rows
}

// withResidual adds the residual at an offset, if the call has one, to the terms of a sum.
func (t *Task) withResidual(terms []unsafe.Pointer, offset, bytes int) []unsafe.Pointer {
	if !t.Epilogue.HasResidual() {
		return terms
	}
	return append(terms, at(&t.Addend, offset, bytes))
}
