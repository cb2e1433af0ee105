package gpu

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/plan"
)

// division is how a collective is cut into pieces and dealt to blocks. All ranks work out the same.
type division struct {
	form                                   form
	chunkBytes, pieceBytes, pieces, blocks int
}

// form is the kernel that runs a collective: the interpreter, or a fused form.
type form uint8

const (
	interpreted form = iota
	inline
	staged
)

const (
	// inlineBytes is each thread's share of an inline all-reduce, whose blocks grow in steps of inlineThreads.
	inlineBytes   = 8
	inlineThreads = 64
)

// minRows is the least that is worth a block of its own, by protocol.
var minRows = [plan.NumProtocols]int{plan.LL: 2, plan.LL128: 2, plan.Simple: 8}

// stagedBytes is what a block of the fused all-reduce handles in a round. More leaves the cache.
const stagedBytes = 128 << 10

// unknownPieceBytes is for an all-to-all whose counts no rank knows in full.
const unknownPieceBytes = 16 << 10

// inlineCapacity returns the longest chunk of an inline all-reduce, or -1 if there is none.
func (g *geometry) inlineCapacity() int {
	if g.ranks > kernels.MaxInlineRanks || g.portable {
		return -1
	}
	return g.blocks * g.threads * inlineBytes
}

func (g *geometry) formOf(c *call.Call, chunkBytes int) form {
	direct := c.Algorithm == plan.DDAFlat || c.Algorithm == plan.DDATree
	switch {
	case c.Form != 0 || g.ranks == 1 || g.portable:
		return interpreted
	case patterns[c.Collective] != 0 && c.Algorithm == plan.DDAFlat && c.Protocol == plan.LL && chunkBytes <= g.inlineCapacity():
		return inline
	case c.Collective != plan.AllReduce && c.Collective != plan.Barrier:
		return interpreted
	case direct && c.Protocol == plan.LL && chunkBytes <= g.inlineCapacity():
		return inline
	case c.Algorithm == plan.DDATree && c.Protocol == plan.Simple:
		return staged
	default:
		return interpreted
	}
}

func (g *geometry) divide(c *call.Call) division {
	program := c.Route.Program
	stripes := max(1, g.blocks/len(program.Channels))
	d := division{chunkBytes: c.Route.ChunkBytes(c.PartBytes()), pieceBytes: g.capacity(c.Protocol)}
	if g.portable {
		if d.pieceBytes = g.slotBytes; program.Scratch > 0 {
			d.pieceBytes = min(d.pieceBytes, host.ScratchSliceBytes)
		}
		d.pieces, d.blocks = call.CeilDiv(d.chunkBytes, d.pieceBytes), min(g.blocks, len(program.Channels))
		return d
	}
	if d.form = g.formOf(c, d.chunkBytes); d.form == inline {
		d.pieceBytes = call.RoundUp(max(1, call.CeilDiv(d.chunkBytes, g.politeBlocks)), inlineThreads*inlineBytes)
		d.pieceBytes = min(d.pieceBytes, g.threads*inlineBytes)
		d.blocks = max(1, call.CeilDiv(d.chunkBytes, d.pieceBytes))
		return d
	}
	if program.Scratch > 0 {
		_, scratch := g.planScratch()
		d.pieceBytes = min(d.pieceBytes, scratch/program.Scratch&^(call.ChunkAlignment-1))
	}
	if c.Collective == plan.AllToAll && c.Layout != nil {
		d.pieceBytes, d.blocks = min(d.pieceBytes, unknownPieceBytes), g.blocks
		return d
	}
	if d.form == staged {
		d.pieceBytes = min(d.pieceBytes, stagedBytes/g.ranks&^(g.rowBytes()-1))
	}

	// Give every block the same number of pieces, and as few as fit the slots.
	row := g.rowData(c.Protocol)
	turns := max(1, call.CeilDiv(d.chunkBytes, stripes*d.pieceBytes))
	even := call.RoundUp(call.CeilDiv(d.chunkBytes, stripes*turns), minRows[c.Protocol]*row)
	d.pieceBytes = min(d.pieceBytes, max(even, row))
	d.pieces = max(1, call.CeilDiv(d.chunkBytes, d.pieceBytes))
	d.blocks = min(g.blocks, min(stripes, d.pieces)*len(program.Channels))
	return d
}
