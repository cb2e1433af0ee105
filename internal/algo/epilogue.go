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

// RowWarps returns how many warps an inline kernel gives a row, each with a segment for every owner.
func RowWarps(rowBytes, segmentBytes, owners int) int {
	return call.CeilDiv(rowBytes, segmentBytes*owners)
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
	rows, bytes := s.Rows()
	return g.fusesRows(bytes) && rows*RowWarps(bytes, g.SegmentBytes, owners)*g.SegmentBytes <= 2*g.InlineBytes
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
