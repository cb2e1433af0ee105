package gpu

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// division is how a collective is cut into pieces and dealt to blocks. All ranks work out the same.
type division struct{ chunkBytes, pieceBytes, pieces, blocks int }

// minRows is the least that is worth a block of its own, by protocol.
var minRows = [plan.NumProtocols]int{plan.LL: 2, plan.LL128: 2, plan.Simple: 8}

// unknownPieceBytes is for an all-to-all whose counts no rank knows in full.
const unknownPieceBytes = 16 << 10

func (g *geometry) fuses(c *call.Call) bool {
	return c.Collective == plan.AllReduce && c.Algorithm == plan.DDATree && c.Protocol == plan.Simple &&
		c.Form == 0 && g.ranks > 1
}

func (g *geometry) divide(c *call.Call) division {
	program := c.Route.Program
	stripes := max(1, g.blocks/len(program.Lanes))
	d := division{chunkBytes: c.Route.ChunkBytes(c.PartBytes()), pieceBytes: g.capacity(c.Protocol)}
	if program.Scratch > 0 {
		_, scratch := g.planScratch()
		d.pieceBytes = min(d.pieceBytes, scratch/program.Scratch&^(call.ChunkAlignment-1))
	}
	if c.Collective == plan.AllToAll && c.Layout != nil {
		d.pieceBytes, d.blocks = min(d.pieceBytes, unknownPieceBytes), g.blocks
		return d
	}
	if g.fuses(c) {
		d.pieceBytes = min(d.pieceBytes, tuneStage/g.ranks&^(rowBytes-1))
	}

	// Give every block the same number of pieces, and as few as fit the slots.
	row := rowData(c.Protocol)
	turns := max(1, call.CeilDiv(d.chunkBytes, stripes*d.pieceBytes))
	even := call.RoundUp(call.CeilDiv(d.chunkBytes, stripes*turns), minRows[c.Protocol]*row)
	d.pieceBytes = min(d.pieceBytes, max(even, row))
	d.pieces = max(1, call.CeilDiv(d.chunkBytes, d.pieceBytes))
	d.blocks = min(g.blocks, min(stripes, d.pieces)*len(program.Lanes))
	return d
}

var tuneStage = 128 << 10
