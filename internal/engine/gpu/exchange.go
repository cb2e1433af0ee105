package gpu

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
)

const (
	// minDirectBytes, for each block, is the least that repays the ranks' swapping of their buffers' locations.
	minDirectBytes = 32 << 10

	// cachedRoundBytes is what the ranks of a GPU may put in slots in a round. With more, the slots leave its second-level
	// cache, and the memory that the ranks share carries every byte twice. Result slots are never discarded, so a sum of
	// chunks has slices of cachedResultBytes at most.
	cachedRoundBytes  = 8<<20 + 512<<10
	cachedResultBytes = 20 << 10

	// From wideBytes for each block on, more blocks repay the launch that waits for the peers.
	wideBytes = 256 << 10

	sumsChunks = kernels.SendsEach | kernels.KeepsEach | kernels.Reduces
)

// exchanges reports whether the exchange kernel runs a call. A two-shot all-reduce on one host is one of its patterns.
func exchanges(s *conn.Sizes, c *call.Call) bool {
	return c.Kernel == call.Exchange || c.Kernel == call.TwoShot && !fusesEpilogue(s, c) && !acrossHosts(s, c)
}

// patternOf describes a call of the exchange kernel.
func patternOf(c *call.Call) uint32 {
	switch {
	case c.Kernel == call.TwoShot, c.Collective == plan.Reduce && c.Algorithm == plan.DDATree:
		return patterns[c.Collective] | sumsChunks
	case c.Collective == plan.AllReduce:
		return kernels.Reduces
	}
	return patterns[c.Collective]
}

// fetches reports whether ranks of the exchange kernel read slots that are not their own.
func fetches(c *call.Call) bool {
	pattern := patternOf(c)
	return pattern == kernels.KeepsEach || pattern == kernels.FromRoot || pattern&sumsChunks == sumsChunks
}

func longerBytes(s *conn.Sizes, c *call.Call) int {
	return max(c.Collective.Parts(s.Ranks)) * c.PartBytes()
}

// goesWide reports whether a call has WideBlocks, which start only once every rank has come.
func goesWide(s *conn.Sizes, c *call.Call) bool {
	bytes := longerBytes(s, c)
	return bytes >= largeBytes || s.WideBlocks > s.Blocks && bytes >= s.Blocks*wideBytes && exchanges(s, c)
}

// dealRounds gives every block of the exchange kernel the same number of slices. A call of one slice a block has a lag
// of one, and any other a lag of two.
func (d *division) dealRounds(s *conn.Sizes, c *call.Call) {
	blocks, tile, longest := s.Blocks, minRows[plan.Simple]*s.RowBytes(), s.SlotBytes
	if goesWide(s, c) {
		blocks = s.WideBlocks
	}
	if c.Collective.Reduces() { // scratch holds two slices of each buffer that is not aligned
		longest = s.ScratchBytes / 4
	}
	if d.lag = 1; d.chunkBytes > blocks*longest {
		if d.lag = 2; fetches(c) {
			longest = kernels.ResultSlots * s.SlotBytes / (2 * d.lag)
		}
		if s.Sharers > 1 && s.OnFabric {
			longest = min(longest, max(tile, cachedSliceBytes(s, c, blocks)/tile*tile))
		}
	}
	rounds := max(1, call.CeilDiv(d.chunkBytes, blocks*longest))
	d.sliceBytes = min(longest, call.RoundUp(max(1, call.CeilDiv(d.chunkBytes, blocks*rounds)), tile))
	d.slices = max(1, call.CeilDiv(d.chunkBytes, d.sliceBytes))
	d.blocks = min(blocks, d.slices)
}

// cachedSliceBytes shares out the cache among the slots that the ranks of a GPU fill in a round.
func cachedSliceBytes(s *conn.Sizes, c *call.Call, blocks int) int {
	blockBytes := cachedRoundBytes / (s.Sharers * blocks)
	switch pattern := patternOf(c); {
	case pattern&sumsChunks == sumsChunks:
		return min(blockBytes/s.Ranks, cachedResultBytes)
	case pattern&(kernels.SendsEach|kernels.Reduces) != 0 && !c.Collective.Rooted():
		return blockBytes / (s.Ranks - 1)
	}
	return blockBytes
}

func (e *Engine) launchExchange(c *call.Call, common *kernels.Collective, d division, set *kernels.Collectives, stream driver.Stream) error {
	args, kernel := &e.args.exchange, set.Fused[call.Exchange]
	*args = kernels.ExchangeArgs{
		Collective: *common, Buffers: kernels.BufferDescriptor{Row: [2]uint32{kernels.Unregistered, kernels.Unregistered}},
		Pattern: patternOf(c), Root: uint32(c.Root), Lag: uint32(d.lag), Discards: flag(e.sizes.OnFabric && d.lag == 2),
	}
	hasParts := max(c.Collective.Parts(e.sizes.Ranks)) > 1
	shifted := (c.Src.Device|c.Dst.Device)%conn.PackBytes != 0 || hasParts && c.PartBytes()%conn.PackBytes != 0
	if shifted {
		kernel = set.ShiftedExchange
	}
	if e.mayBeDirect(c, d) && (!shifted || !c.Collective.Reduces()) {
		args.Buffers = e.describeDirect(c)
	}
	return e.device.Launch(kernel, d.blocks, d.threads, kernels.Argument(args), stream)
}

// mayBeDirect keeps to a fabric, because a direct call reads its peers' memory. In place, the peers of an all-to-all
// would overwrite what has yet to be sent, and so would those of a one-shot all-reduce.
func (e *Engine) mayBeDirect(c *call.Call, d division) bool {
	if !e.sizes.OnFabric || patternOf(c) == kernels.Reduces || c.Collective == plan.AllToAll && c.Src.Device == c.Dst.Device {
		return false
	}
	// Staged, a sum of chunks waits for its peers twice, as a direct call does.
	return patternOf(c)&sumsChunks == sumsChunks || longerBytes(e.sizes, c) >= d.blocks*minDirectBytes
}

// describeDirect names only the buffers that peers use.
func (e *Engine) describeDirect(c *call.Call) kernels.BufferDescriptor {
	pattern, isRoot := patternOf(c), int(c.Root) == e.rank
	var src, dst *call.Region
	if pattern&kernels.Reduces != 0 || pattern&kernels.FromRoot != 0 && isRoot {
		src = &c.Src
	}
	if c.Collective != plan.ReduceScatter && c.Collective != plan.Scatter && (pattern&kernels.ToRoot == 0 || isRoot) {
		dst = &c.Dst
	}
	return e.describeBuffers(src, dst)
}
