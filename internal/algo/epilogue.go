package algo

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/reduce"
)

// FusesEpilogue reports whether the call's kernel, as Kernel returns it, does the epilogue too. Otherwise another follows.
func FusesEpilogue(s *call.Shape, k call.Kernel, acrossHosts bool) bool {
	return hasFusedEpilogue(s) && !acrossHosts && (k == call.InlineOneShot || k == call.InlineTwoShot || k == call.TwoShot)
}

func hasFusedEpilogue(s *call.Shape) bool {
	return s.Epilogue != 0 && s.IsFloatSum() && s.Op == reduce.Sum
}

// RowPacks returns how many packs of a row a thread of the inline kernels holds. It takes the number of ranks that
// each reduce a chunk, or 1.
func RowPacks(owners int) int {
	if owners == 1 {
		return call.OneShotRowPacks
	}
	return call.TwoShotRowPacks
}

// PaddedBytes returns the length of a call with an epilogue when each row but the last is padded to whole packs.
func PaddedBytes(s *call.Shape) int {
	rows, bytes := s.Rows()
	return s.PartBytes() + max(0, rows-1)*(call.RoundUp(bytes, call.ChunkAlignment)-bytes)
}

// SliceRows returns how many rows fit a slot of the two-shot kernel, with two words for each of their segments.
func SliceRows(rowBytes, segmentBytes, slotBytes int) int {
	return (slotBytes - call.ChunkAlignment) / (rowBytes + call.CeilDiv(rowBytes, 2*segmentBytes)*call.ChunkAlignment)
}

// fusesRows reports whether a row is one run, whose partial sums a warp can add up.
func (g *GPUs) fusesRows(rowBytes int) bool {
	return g.SegmentBytes != 0 && rowBytes <= reduce.RunBytes
}

// rowsFitInline takes a call that hasFusedEpilogue.
func (m *Machine) rowsFitInline(s *call.Shape, owners int) bool {
	g := m.GPUs
	_, bytes := s.Rows()
	return g.fusesRows(bytes) && bytes <= g.BlockWarps*RowPacks(owners)*g.SegmentBytes && m.fitsFlagless(PaddedBytes(s), owners)
}

func (m *Machine) rowsFitTwoShot(s *call.Shape) bool {
	if !hasFusedEpilogue(s) {
		return true
	}
	_, bytes := s.Rows()
	return m.GPUs.fusesRows(bytes) && SliceRows(bytes, m.GPUs.SegmentBytes, m.Slots.Bytes) > 0
}

// followUpPrice returns what an epilogue adds to a call on GPUs whose kernel does not do it.
func (m *Machine) followUpPrice(s *call.Shape, k call.Kernel) float64 {
	if s.Epilogue == 0 || m.GPUs == nil || FusesEpilogue(s, k, m.Hosts.Several()) {
		return 0
	}
	return interpreterStart + float64(s.PartBytes())/followUpRate
}

// followUpRate is an estimate, for a kernel that reads its rows twice and writes them once.
const followUpRate = 500 * gbps
