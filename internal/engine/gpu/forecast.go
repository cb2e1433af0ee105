package gpu

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
)

// Forecast returns how an engine with those sizes would cut a routed collective, and the blocks that it would launch.
func Forecast(s *conn.Sizes, c *call.Call) (sliceBytes, slices, blocks int) {
	d := divide(s, c)
	return d.sliceBytes, d.slices, d.blocks
}
