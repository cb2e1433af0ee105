package gpu

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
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
