package gpu

import (
	"iter"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
)

// This file tells the simulator what an engine would launch.

// Forecast is how a collective would be cut.
type Forecast struct {
	ChunkBytes, SliceBytes, Blocks int
	// Passes is the most slices that a block has of each chunk.
	Passes int
	// Group is the rounds that the two-shot kernel across hosts takes over a slice, and zero for any other kernel.
	Group int
}

// ForecastOf takes a call that has a route.
func ForecastOf(s *conn.Sizes, c *call.Call) Forecast {
	d := divide(s, c)
	if d.passes == 0 {
		d.passes = call.CeilDiv(d.slices, max(1, d.blocks/len(c.Route.Program.Channels)))
	}
	return Forecast{d.chunkBytes, d.sliceBytes, d.blocks, d.passes, d.group}
}

// RailsOf returns the roster of the two-shot kernel across hosts, and the rails of its even and its odd channels.
func RailsOf(s *conn.Sizes, rank int, source *plan.Program) (roster []int, rails [2]kernels.Rail) {
	var p program
	p.joinRails(s, rank, source)
	return p.rosters[0], p.rails
}

// Needs yields the slots that a rank would connect for a routed collective that is not inline.
func Needs(s *conn.Sizes, transports conn.Transports, rank int, c *call.Call) iter.Seq[conn.Need] {
	return compile(s, transports, rank, c).needs(divide(s, c).blocks)
}

// StateBytes returns what an engine holds from the start, on its device and in pinned memory.
func StateBytes(s *conn.Sizes) int {
	_, bytes := new(state).lay(s)
	return bytes + statusBytes + programBytes
}

// Describe returns what selection knows of engines with those sizes, unless their streams wait.
func Describe(s *conn.Sizes, transports conn.Transports) algo.GPUs {
	return algo.GPUs{
		Uses: transports.Used(), Domains: transports.Domains(), HostRanks: s.HostRanks, HostPeers: s.HostPeers != nil, CDNA: s.Vendor == driver.AMD,
		Blocks: s.Blocks, InlineBytes: InlineBytes(s), FlaglessBytes: s.InlineSlotBytes, BlockWarps: s.Threads / s.Vendor.Lanes(), SegmentBytes: s.RowBytes(),
		PairGBps: s.Slowest.PairGBps, EgressGBps: s.Slowest.EgressGBps, RoundTrip: s.Slowest.RoundTrip,
	}
}
