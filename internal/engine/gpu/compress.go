package gpu

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/quant"
)

var compressedStages = [plan.NumCollectives]kernels.Stages{
	plan.AllReduce:     {Offers: 1, Sums: 1, Spreads: 1, Collects: 1},
	plan.ReduceScatter: {Offers: 1, Sums: 1},
	plan.AllGather:     {Spreads: 1, Collects: 1},
	plan.AllToAll:      {Offers: 1, Collects: 1},
}

// A thread takes one of the format's blocks at a time. Pieces grow by a warp of any vendor, up to two passes.
const (
	compressedGrain  = 64 * quant.BlockLength
	compressedLength = 1024 * quant.BlockLength
)

// pieceLength returns the elements in each message of a compressed call.
func (g *geometry) pieceLength(share int) int {
	most := call.PieceLength(g.slotBytes)
	if g.portable {
		return most // as on the host
	}
	most = min(most, compressedLength)
	turns := max(1, call.CeilDiv(share, g.blocks*most))
	return min(most, call.RoundUp(max(1, call.CeilDiv(share, g.blocks*turns)), compressedGrain))
}

func (e *Engine) launchCompressed(c *call.Call, stream driver.Stream) error {
	g, shape := &e.geometry, c.Pack()
	slotsAt, slotBytes := g.slots(plan.Simple)
	share, total := c.Share(g.ranks)
	length := g.pieceLength(share)
	pieces := max(1, call.CeilDiv(share, length))
	args := &e.args.compress
	*args = kernels.CompressArgs{
		Collective: kernels.Collective{
			Comm: e.comm(collectiveLinks, slotsAt, slotBytes), Shape: shape, Hash: shape.Hash(),
			Buffer: [2]driver.Ptr{c.Src.Device, c.Dst.Device}, PartBytes: uint64(c.PartBytes()), Pieces: uint32(pieces),
			Type: uint32(c.Type), Divisor: uint32(c.Divisor(g.ranks)),
		},
		Share: uint64(share), Total: uint64(total), Length: uint32(length), Format: uint32(c.Format()),
		Stages: compressedStages[c.Collective],
	}
	return e.device.Launch(e.device.kernels.Compress, min(g.blocks, pieces), g.threads, argument(args), stream)
}
