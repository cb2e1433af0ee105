package gpu

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
)

// arguments is where kernel arguments are built, so that a launch allocates nothing.
type arguments struct {
	plan      kernels.PlanArgs
	allReduce kernels.AllReduceArgs
	inline    kernels.InlineArgs
	compress  kernels.CompressArgs
	layout    kernels.LayoutArgs
	transfers kernels.TransferArgs
	pending   []pendingTransfer
}

// Launch queues calls that progress together. They follow the work on all the streams, and later work
// on any of them follows the calls.
func (e *Engine) Launch(calls []call.Call, streams []driver.Stream) error {
	if err := checkSelfTransfers(calls, e.rank); err != nil {
		return err
	}
	if err := e.checkBranching(calls, streams[0]); err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.monitor.Err(); err != nil {
		return err
	}
	// The peers make their calls whether or not this one was queued, so an error is for all of them.
	if err := e.launch(calls, streams[0], streams[1:]); err != nil {
		return e.monitor.Fail(err)
	}
	if e.proxy != nil {
		e.proxy.rouse()
	}
	return nil
}

func (e *Engine) launch(calls []call.Call, stream driver.Stream, others []driver.Stream) error {
	o, err := e.begin(stream)
	if err != nil {
		return err
	}
	for _, other := range others {
		if err := e.chain(stream, other); err != nil {
			return err
		}
	}
	if err := e.launchTogether(calls, o); err != nil {
		return err
	}
	for _, other := range others {
		if err := e.chain(other, stream); err != nil {
			return err
		}
	}
	return e.end(o)
}

func kindsOf(calls []call.Call) (transfers, collectives bool) {
	for i := range calls {
		transfers, collectives = transfers || calls[i].IsTransfer(), collectives || !calls[i].IsTransfer()
	}
	return transfers, collectives
}

// launchTogether runs the collectives in order, and the transfers beside them.
func (e *Engine) launchTogether(calls []call.Call, o *order) error {
	transferStream := o.stream
	if transfers, collectives := kindsOf(calls); transfers {
		if collectives {
			transferStream = e.side
		}
		if err := e.chain(transferStream, o.stream); err != nil {
			return err
		}
		if err := e.launchTransfers(calls, transferStream); err != nil {
			return err
		}
	}
	for i := range calls {
		if c := &calls[i]; !c.IsTransfer() {
			if err := e.launchCollective(c, o); err != nil {
				return err
			}
		}
	}
	return e.chain(o.stream, transferStream)
}

func (e *Engine) comm(kind, slotsAt, slotBytes int) kernels.Comm {
	return kernels.Comm{
		Links: e.at(e.sections.links[kind]), Blocks: e.at(e.sections.blocks[kind]),
		Troubled: e.at(e.sections.troubled), Status: e.pinned.address,
		Rank: uint32(e.rank), Size: uint32(e.geometry.ranks), MaxBlocks: uint32(e.geometry.blocksOf(kind)),
		SlotsAt: uint32(slotsAt), SlotBytes: uint32(slotBytes),
	}
}

func (e *Engine) launchCollective(c *call.Call, o *order) error {
	if c.Compressed() {
		if err := e.launchCompressed(c, o.stream); err != nil || e.turns == nil {
			return err
		}
		return e.turns.ringPeers(e.args.compress.Comm, o.stream)
	}
	slotsAt, slotBytes := e.geometry.slots(c.Protocol)
	shape, division := c.Pack(), e.geometry.divide(c)
	common := kernels.Collective{
		Comm: e.comm(collectiveLinks, slotsAt, slotBytes), Shape: shape, Hash: shape.Hash(),
		Buffer:    [2]driver.Ptr{c.Src.Device, c.Dst.Device},
		PartBytes: uint64(c.PartBytes()), ChunkBytes: uint64(division.chunkBytes),
		PieceBytes: uint32(division.pieceBytes), Pieces: uint32(division.pieces),
		Type: uint32(c.Type), Op: uint32(c.Op), Divisor: uint32(c.Divisor(e.geometry.ranks)),
	}
	set := e.device.kernels.For(&c.Shape)
	if e.turns != nil {
		division.form = interpreted
	}
	switch division.form {
	case inline:
		kernel, args := set.InlineFlat, &e.args.inline
		if c.Algorithm == plan.DDATree {
			kernel = set.InlineTree
		} else if c.Collective != plan.AllReduce && c.Collective != plan.Barrier {
			kernel = set.InlineExchange
		}
		args.Collective, args.Pattern, args.Root = common, patterns[c.Collective], uint32(c.Root)
		for rank, base := range e.scratch.Bases {
			args.Areas[rank] = base + uintptr(e.sections.inline)
		}
		return e.device.Launch(kernel, division.blocks, division.pieceBytes/inlineBytes, argument(args), o.stream)
	case staged:
		args := &e.args.allReduce
		args.Collective, args.Reach = common, e.reach(&c.Src, &c.Dst, o)
		return e.device.Launch(set.AllReduce, division.blocks, e.geometry.threads, argument(args), o.stream)
	}

	program, records, err := e.install(c.Route, o)
	if err != nil {
		return err
	}
	scratchAt, _ := e.geometry.planScratch()
	args := &e.args.plan
	*args = kernels.PlanArgs{
		Collective: common, Program: program, Records: uint32(records), ScratchAt: uint32(scratchAt),
		Lanes: uint32(len(c.Route.Program.Channels)), Slices: uint32(c.Route.Program.ChunksPerPart),
		Scalar: c.Scalar, DeviceScalar: c.DeviceScalar,
	}
	if c.Form&call.PreMultiplied != 0 {
		args.PreMultiplied = 1
	}
	if c.Layout != nil {
		if err := e.passLayout(c, args, o.stream); err != nil {
			return err
		}
	}
	if e.turns != nil {
		return e.turns.launchPlan(args, c.Route.Program, division.blocks, o.stream)
	}
	if e.triesDirect(c) {
		args.Pattern, args.Root, args.Reach = patterns[c.Collective], uint32(c.Root), e.directReach(c, o)
	}
	return e.device.Launch(set.Plan[c.Protocol], division.blocks, e.geometry.threads, argument(args), o.stream)
}

// passLayout points the kernel to per-rank counts, first putting them on the device if they are not.
func (e *Engine) passLayout(c *call.Call, args *kernels.PlanArgs, stream driver.Stream) error {
	inputParts, outputParts := c.Collective.Parts(e.geometry.ranks)
	args.Parts = [2]uint32{uint32(inputParts), uint32(outputParts)}
	args.Limit = [2]uint64{uint64(c.Src.Bytes / c.Type.Size()), uint64(c.Dst.Bytes / c.Type.Size())}
	args.Counts, args.Offsets = c.Layout.Counts, c.Layout.Offsets
	if args.Counts[plan.Input] != 0 {
		return nil
	}
	store := &e.args.layout
	store.To = e.at(e.sections.layout)
	rowBytes := uintptr(len(argument(&store.Values[0])))
	for place, parts := range c.Layout.Parts {
		args.Counts[place], args.Offsets[place] = store.To+uintptr(place)*rowBytes, store.To+uintptr(2+place)*rowBytes
		for i, part := range parts {
			store.Values[place][i], store.Values[2+place][i] = int64(part.Count), int64(part.Offset)
		}
	}
	return e.device.Launch(e.device.kernels.StoreLayout, 1, e.geometry.threads, argument(store), stream)
}
