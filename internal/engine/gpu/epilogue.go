package gpu

import (
	"math/bits"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/reduce"
)

// epilogueArguments is as arguments, for the kernels that have an epilogue.
type epilogueArguments struct {
	inline   kernels.InlineRowsArgs
	twoShot  kernels.TwoShotRowsArgs
	followUp kernels.FollowUpArgs
}

// FusesEpilogue reports whether one kernel makes both the call and its epilogue.
func (e *Engine) FusesEpilogue(c *call.Call) bool { return fusesEpilogue(e.sizes, c) }

func fusesEpilogue(s *conn.Sizes, c *call.Call) bool {
	return c.Epilogue != 0 && algo.FusesEpilogue(&c.Shape, c.Kernel, acrossHosts(s, c))
}

func ownersOf(s *conn.Sizes, c *call.Call) int {
	if c.Kernel == call.InlineOneShot {
		return 1
	}
	return s.Ranks
}

// dealRows cuts a call that fusesEpilogue. Chunks and slices of the two-shot kernel are whole rows.
func (d *division) dealRows(s *conn.Sizes, c *call.Call) {
	rows, rowBytes := c.Rows()
	chunkRows := call.CeilDiv(rows, ownersOf(s, c))
	if isInline(c.Kernel) {
		d.dealThreads(s, rows*algo.RowWarps(rowBytes, s.RowBytes(), ownersOf(s, c))*s.Vendor.Lanes())
		return
	}
	most := min(algo.SliceRows(rowBytes, s.RowBytes(), s.SlotBytes), twoShotSliceBytes/rowBytes)
	rounds := max(1, call.CeilDiv(chunkRows, s.AllPairsBlocks*most))
	sliceRows := min(most, max(call.CeilDiv(chunkRows, s.AllPairsBlocks*rounds), call.CeilDiv(minRows[c.Protocol]*s.RowBytes(), rowBytes)))
	d.chunkBytes, d.sliceBytes = chunkRows*rowBytes, sliceRows*rowBytes
	d.slices = max(1, call.CeilDiv(chunkRows, sliceRows))
	d.blocks = min(s.AllPairsBlocks, d.slices)
}

func (e *Engine) describeEpilogue(c *call.Call) kernels.Epilogue {
	rows, rowBytes := c.Rows()
	described := kernels.Epilogue{
		Bias: c.Addend.Device, Rows: uint32(rows), RowBytes: uint32(rowBytes), LastRowBytes: uint32(c.PartBytes() - (rows-1)*rowBytes),
		Segments: uint32(call.CeilDiv(rowBytes, e.sizes.RowBytes())),
	}
	if !c.Epilogue.Normalises() {
		return described
	}
	n := c.Norm()
	described.Residual, described.Bias = c.Addend.Device, 0
	described.Weight, described.Out, described.Scales = c.Weight.Device, c.Out.Device, c.Scales.Device
	described.Hidden, described.Epsilon, described.Offset = float32(n.Hidden), n.Epsilon, n.Offset()
	described.OutType, described.Scaling, described.RowScales = uint32(n.Out), uint32(n.Scaling), uint32(n.RowScales())
	if described.GroupBits = 31; n.Scaling == reduce.GroupScale {
		described.GroupBits = uint32(bits.TrailingZeros(uint(n.Group * c.Type.Size())))
	}
	return described
}

func (e *Engine) launchWithEpilogue(c *call.Call, common *kernels.Collective, d division, stream driver.Stream) error {
	epilogue, kernel := e.describeEpilogue(c), e.device.kernels.Epilogues.Fused(c)
	rowBytes, addresses := int(epilogue.RowBytes), c.Src.Device|c.Dst.Device|c.Addend.Device|c.Weight.Device|c.Out.Device
	epilogue.Unaligned = flag((int(addresses)|rowBytes|c.PartBytes())%conn.PackBytes != 0)
	if isInline(c.Kernel) {
		owners, args := ownersOf(e.sizes, c), &e.args.epilogue.inline
		epilogue.RowWarps, epilogue.OwnersReciprocal = uint32(algo.RowWarps(rowBytes, e.sizes.RowBytes(), owners)), uint32(call.CeilDiv(1<<16, owners))
		e.describeInline(&args.InlineArgs, c, common)
		args.Epilogue = epilogue
		return e.device.Launch(kernel, d.blocks, d.threads, kernels.Argument(args), stream)
	}
	epilogue.ChunkRows, epilogue.SliceRows = uint32(d.chunkBytes/rowBytes), uint32(d.sliceBytes/rowBytes)
	args := &e.args.epilogue.twoShot
	args.Collective, args.Buffers, args.Epilogue = *common, e.describeBuffers(&c.Src, nil), epilogue
	return e.device.Launch(kernel, d.blocks, d.threads, kernels.Argument(args), stream)
}

// followUp launches the epilogue of a call whose own kernel has none. It waits for nobody, so it may fill the GPU.
func (e *Engine) followUp(c *call.Call, stream driver.Stream) error {
	if c.Epilogue == 0 || c.Count == 0 || fusesEpilogue(e.sizes, c) {
		return nil
	}
	const blocksPerProcessor = 2
	args := &e.args.epilogue.followUp
	*args = kernels.FollowUpArgs{Sums: c.Dst.Device, Bytes: uint64(c.PartBytes()), Type: uint32(c.Type), Op: uint32(c.Op), Epilogue: e.describeEpilogue(c)}
	rows, _ := c.Rows()
	blocks := min(rows, blocksPerProcessor*e.device.Info().Processors)
	return e.device.Launch(e.device.kernels.Epilogues.FollowUp(&c.Shape), blocks, e.sizes.Threads, kernels.Argument(args), stream)
}
