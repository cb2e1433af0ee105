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
	if isInline(c.Kernel) {
		d.dealInlineRows(s, c)
		return
	}
	rows, rowBytes := c.Rows()
	chunkRows := call.CeilDiv(rows, s.Ranks)
	most := min(algo.SliceRows(rowBytes, s.RowBytes(), s.SlotBytes), max(1, twoShotSliceBytes/rowBytes))
	rounds := max(1, call.CeilDiv(chunkRows, s.AllPairsBlocks*most))
	sliceRows := min(most, max(call.CeilDiv(chunkRows, s.AllPairsBlocks*rounds), call.CeilDiv(minRows[c.Protocol]*s.RowBytes(), rowBytes)))
	d.chunkBytes, d.sliceBytes = chunkRows*rowBytes, sliceRows*rowBytes
	d.slices = max(1, call.CeilDiv(chunkRows, sliceRows))
	d.blocks = min(s.AllPairsBlocks, d.slices)
}

// noteBytes is what a multiprocessor writes in the time that a note takes from one block to another.
const noteBytes = 48 << 10

// spreadsRows reports whether the rows' partial sums should cross between blocks, so that more blocks share the writing.
func spreadsRows(s *conn.Sizes, rows, segments, owners int) bool {
	copies := 3 // two results, and zeros for a slot
	if owners == 1 {
		copies = 2 * s.Ranks
	}
	spared := copies * segments * s.RowBytes() * (s.InlineBlocks - rows) / s.InlineBlocks
	return spared > noteBytes/512*s.Threads && rows*segments*s.Vendor.Lanes() <= s.InlineBlocks*s.Threads
}

// dealInlineRows gives a row as many warps as it can use, and halves them while that lets the blocks take fewer turns.
func (d *division) dealInlineRows(s *conn.Sizes, c *call.Call) {
	rows, rowBytes := c.Rows()
	lanes, segments, owners := s.Vendor.Lanes(), call.CeilDiv(rowBytes, s.RowBytes()), ownersOf(s, c)
	d.chunkBytes = call.AlignedChunkBytes(algo.PaddedBytes(&c.Shape), owners)
	if spreadsRows(s, rows, segments, owners) {
		d.rowWarps = segments
		d.dealThreads(s, rows*segments*lanes)
		return
	}
	warps, fewest := s.Threads/lanes, call.CeilDiv(segments, algo.RowPacks(owners))
	d.rowWarps = call.CeilDiv(segments, call.CeilDiv(segments, warps))
	for d.rowWarps > fewest && rows > s.Blocks*(warps/d.rowWarps) {
		d.rowWarps = max(fewest, d.rowWarps/2)
	}
	blockRows := max(1, min(warps/d.rowWarps, call.CeilDiv(rows, s.Blocks)))
	d.threads, d.blocks = blockRows*d.rowWarps*lanes, call.CeilDiv(rows, blockRows)
	if owners > 1 { // the first shot can use blocks that have no row
		d.blocks = max(d.blocks, call.CeilDiv(d.chunkBytes, d.threads*conn.PackBytes))
	}
	d.blocks = min(max(1, d.blocks), s.Blocks)
	d.sliceBytes = call.CeilDiv(d.chunkBytes, d.blocks)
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
		args, padded := &e.args.epilogue.inline, algo.PaddedBytes(&c.Shape)
		epilogue.RowWarps, epilogue.RowWarpsReciprocal = uint32(d.rowWarps), uint32(call.CeilDiv(1<<31, d.rowWarps))
		if d.threads%(d.rowWarps*e.sizes.Vendor.Lanes()) != 0 {
			epilogue.NotesAt = uint32(kernels.InlineSlots*e.sizes.InlineSlotBytes + e.sizes.Blocks*kernels.InlineSignatureBytes)
		}
		epilogue.Pitch, epilogue.PaddedBytes = uint32(call.RoundUp(rowBytes, conn.PackBytes)), uint32(padded)
		e.describeInline(&args.InlineArgs, c, common, d, padded, true)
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
