package gpu

import (
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/quant"
)

// division is how a collective is cut into slices and dealt to blocks. All ranks work out the same.
type division struct {
	chunkBytes, sliceBytes, slices, blocks, threads int
	// Across hosts, the two-shot kernel makes so many passes, and takes a group of rounds over each slice.
	passes, group int
	// lag is that of the exchange kernel.
	lag int
	// The inline kernels give each row of an epilogue so many warps.
	rowWarps int
}

const (
	// inlineBytes is each thread's share of an inline call that has flags. Its blocks grow in steps of inlineThreads.
	inlineBytes   = 8
	inlineThreads = 64
	// With longer slices than twoShotSliceBytes the slots leave the cache, and with shorter ones a round is mostly waiting.
	twoShotSliceBytes = 32 << 10
	// unknownSliceBytes is for an all-to-all whose counts no rank knows in full.
	unknownSliceBytes = 16 << 10
	// A thread takes one of a compressed format's blocks at a time. Slices grow by a warp of any vendor, up to two passes.
	compressedGrain  = 64 * quant.BlockLength
	compressedLength = 1024 * quant.BlockLength
)

// minRows is the least that is worth a block of its own, by protocol.
var minRows = [plan.NumProtocols]int{plan.LL: 2, plan.LL128: 2, plan.Simple: 8}

// InlineBytes returns the longest chunk that the inline kernels take, or -1 if they cannot run.
func InlineBytes(s *conn.Sizes) int {
	if s.InlineBlocks == 0 {
		return -1
	}
	return s.InlineBlocks * s.Threads * inlineBytes
}

// Slots returns the room that a slice of a plan has.
func Slots(s *conn.Sizes) algo.Slots {
	slots := algo.Slots{Bytes: s.SlotBytes, LeastBytes: s.MinSliceBytes, ScratchBytes: s.ScratchBytes}
	if s.HostPeers != nil {
		slots.ScratchSliceBytes = s.HostPeers.ScratchSliceBytes
	}
	return slots
}

// rowData returns how much data a row carries.
func rowData(s *conn.Sizes, protocol plan.Protocol) int {
	switch protocol {
	case plan.LL:
		return s.RowBytes() / 2
	case plan.LL128:
		line := s.Vendor.LineBytes()
		return s.RowBytes() / line * (line - conn.PackBytes)
	default:
		return s.RowBytes()
	}
}

func divide(s *conn.Sizes, c *call.Call) division {
	if c.Route == nil {
		return divideCompressed(s, c)
	}
	d := division{chunkBytes: c.Route.ChunkBytes(c.PartBytes()), threads: s.Threads}
	switch program := c.Route.Program; {
	case fusesEpilogue(s, c):
		d.dealRows(s, c)
	case isInline(c.Kernel) && c.IsDense(s.ThroughHost):
		d.dealThreads(s, call.CeilDiv(d.chunkBytes, conn.PackBytes))
	case isInline(c.Kernel):
		d.dealThreads(s, call.CeilDiv(d.chunkBytes, inlineBytes))
	case exchanges(s, c):
		d.dealRounds(s, c)
	case acrossHosts(s, c):
		d.dealAcrossHosts(s, c)
	case s.HostPeers != nil:
		if d.sliceBytes = program.SliceBytes(s.SlotBytes); program.Scratch > 0 {
			d.sliceBytes = min(d.sliceBytes, s.HostPeers.ScratchSliceBytes)
		}
		d.slices, d.blocks = call.CeilDiv(d.chunkBytes, d.sliceBytes), min(s.Blocks, len(program.Channels))
	default:
		d.dealEvenly(s, c)
	}
	return d
}

// dealThreads spreads the threads of an inline kernel over the blocks. Only flagless calls ask for more than there are.
func (d *division) dealThreads(s *conn.Sizes, threads int) {
	d.threads = min(call.RoundUp(max(1, call.CeilDiv(threads, min(s.InlineBlocks, s.BlockLimit))), inlineThreads), s.Threads)
	d.blocks = min(max(1, call.CeilDiv(threads, d.threads)), s.Blocks)
	d.sliceBytes = call.CeilDiv(d.chunkBytes, d.blocks)
}

func isInline(k call.Kernel) bool {
	return k == call.InlineOneShot || k == call.InlineTwoShot || k == call.InlineExchange
}

// mostBlocks bounds the connections of plans that have many peers across the network.
func mostBlocks(s *conn.Sizes, c *call.Call) int {
	switch entry := algo.Of(c.Algorithm); {
	case entry == nil || entry.AllPairs:
		return s.AllPairsBlocks
	case c.Algorithm == plan.Rail && plan.Bundles(c.Collective, plan.Rail):
		return s.BlocksFor(min(s.Hosts-1, plan.RelayedHosts))
	case c.Algorithm == plan.Rail:
		return s.BlocksFor(s.Hosts - 1)
	}
	return s.Blocks
}

// dealEvenly gives every block the same number of slices, and as few as fit the slots.
func (d *division) dealEvenly(s *conn.Sizes, c *call.Call) {
	program, row, blocks := c.Route.Program, rowData(s, c.Protocol), mostBlocks(s, c)
	_, slotBytes := s.Slots(c.Protocol)
	if d.sliceBytes = program.SliceBytes(slotBytes / s.RowBytes() * row); program.Scratch > 0 {
		d.sliceBytes = min(d.sliceBytes, s.ScratchBytes/program.Scratch&^(call.ChunkAlignment-1))
	}
	stripes := max(1, blocks/len(program.Channels))
	if c.Collective == plan.AllToAll && c.Layout != nil {
		d.sliceBytes, d.blocks = min(d.sliceBytes, unknownSliceBytes), min(blocks, stripes*len(program.Channels))
		return
	}
	rounds := max(1, call.CeilDiv(d.chunkBytes, stripes*d.sliceBytes))
	even := call.RoundUp(call.CeilDiv(d.chunkBytes, stripes*rounds), minRows[c.Protocol]*row)
	least := min(s.MinSliceBytes/max(1, program.Bundle), d.chunkBytes) // a bundle's slices share a message
	d.sliceBytes = min(d.sliceBytes, max(even, row, call.RoundUp(least, row)))
	d.slices = max(1, call.CeilDiv(d.chunkBytes, d.sliceBytes))
	d.blocks = min(blocks, min(stripes, d.slices)*len(program.Channels))
}

// divideCompressed gives sliceBytes before compression.
func divideCompressed(s *conn.Sizes, c *call.Call) division {
	share, _ := c.Share(s.Ranks)
	length, blocks := call.SliceLength(s.SlotBytes), s.Blocks
	if s.HostPeers == nil {
		length, blocks = min(length, compressedLength), s.AllPairsBlocks
		rounds := max(1, call.CeilDiv(share, blocks*length))
		length = min(length, call.RoundUp(max(1, call.CeilDiv(share, blocks*rounds)), compressedGrain))
	}
	slices := max(1, call.CeilDiv(share, length))
	return division{sliceBytes: length * c.Type.Size(), slices: slices, blocks: min(blocks, slices), threads: s.Threads}
}
