package gpu

import (
	"cmp"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
)

// patterns describes the collectives that have an inline, a direct or a two-shot form, apart from all-reduce.
var patterns = [plan.NumCollectives]uint32{
	plan.AllGather: kernels.KeepsEach, plan.ReduceScatter: kernels.SendsEach | kernels.Reduces,
	plan.AllToAll: kernels.SendsEach | kernels.KeepsEach, plan.Broadcast: kernels.FromRoot,
	plan.Reduce: kernels.Reduces | kernels.ToRoot, plan.Gather: kernels.KeepsEach | kernels.ToRoot,
	plan.Scatter: kernels.SendsEach | kernels.FromRoot,
}

const (
	// From largeBytes on, one more launch costs a collective next to nothing.
	largeBytes = 16 << 20
	// waryCalls is how many smaller ones pay for it too, after a long wait has been seen.
	waryCalls = 256
)

func (e *Engine) launchCollective(c *call.Call, o *order) error {
	if c.Kernel == call.CopyEngines {
		return e.launchOnCopyEngines(c, o)
	}
	shape, d := c.Pack(), divide(e.sizes, c)
	common := kernels.Collective{
		Comm: e.comm(conn.Collectives), Shape: shape, Hash: shape.Hash(),
		Buffer:    [2]driver.Ptr{c.Src.Device, c.Dst.Device},
		PartBytes: uint64(c.PartBytes()), ChunkBytes: uint64(d.chunkBytes),
		SliceBytes: uint32(d.sliceBytes), Slices: uint32(d.slices),
		Type: uint32(c.Type), Op: uint32(c.Op), Divisor: uint32(c.Divisor(e.sizes.Ranks)),
	}
	slotsAt, slotBytes := e.sizes.Slots(c.Protocol)
	common.SlotsAt, common.SlotBytes = uint32(slotsAt), uint32(slotBytes)
	if d.blocks > 1 && e.awaitsPeers(c, o) {
		e.args.await = common
		if err := e.device.Launch(e.device.kernels.AwaitPeers, 1, e.sizes.Threads, kernels.Argument(&e.args.await), o.stream); err != nil {
			return err
		}
		common.Recorded = 1
	}
	set := e.device.kernels.For(&c.Shape)
	switch {
	case fusesEpilogue(e.sizes, c):
		return e.launchWithEpilogue(c, &common, d, o.stream)
	case acrossHosts(e.sizes, c):
		return e.launchAcrossHosts(c, &common, d, o)
	case exchanges(e.sizes, c):
		return e.launchExchange(c, &common, d, set, o.stream)
	case c.Kernel == call.Interpreter:
		return e.launchPlan(c, &common, d, set.Plan[c.Protocol], o)
	case c.CompressedBetweenHosts():
		return e.launchPlan(c, &common, d, e.acrossHosts.CodedPlan, o)
	case c.Kernel == call.Quantised:
		return e.launchCompressed(c, &common, d, o)
	default:
		args := &e.args.inline
		if c.Collective == plan.AllReduce && !c.IsDense(e.sizes.ThroughHost) {
			set = e.device.kernels.Flagged()
		}
		e.describeInline(args, c, &common, d, c.PartBytes(), c.Kernel != call.InlineExchange && set != e.device.kernels.Flagged())
		return e.device.Launch(set.Fused[c.Kernel], d.blocks, d.threads, kernels.Argument(args), o.stream)
	}
}

// describeInline takes the bytes that the chunks divide.
func (e *Engine) describeInline(args *kernels.InlineArgs, c *call.Call, common *kernels.Collective, d division, bytes int, flagless bool) {
	args.Collective, args.Pattern, args.Root = *common, patterns[c.Collective], uint32(c.Root)
	args.SlotBytes = uint32(e.sizes.InlineSlotBytes)
	aligned := (int(c.Src.Device|c.Dst.Device)|c.PartBytes())%conn.PackBytes == 0
	args.Wide = flag(aligned && d.chunkBytes > d.blocks*d.threads*conn.PackBytes && args.Divisor&(args.Divisor-1) == 0)
	for rank := range e.sizes.Ranks {
		place, start := rank, rank*d.chunkBytes
		switch {
		case flagless && rank == e.rank:
			place = kernels.MaxInlineRanks - 1
		case flagless && rank > e.rank:
			place--
		}
		args.ChunkStarts[place], args.ChunkLengths[place] = uint32(start), uint32(min(max(bytes-start, 0), d.chunkBytes))
		args.To[place], args.From[place] = e.table.Inline(rank)
	}
}

// awaitsPeers reports whether one block should wait for the peers before the collective's own blocks start. Each
// rank decides for itself. A root whose data fits its queues waits for nobody, and programs may rely on that.
// A small call in a graph never waits so: every replay would pay for one late peer at the time of the capture.
func (e *Engine) awaitsPeers(c *call.Call, o *order) bool {
	switch {
	case e.streamWaits != nil:
		return false
	case goesWide(e.sizes, c):
		return true
	case e.waryCalls.Load() <= 0 || c.Collective.Rooted() || o.capture != 0:
		return false
	}
	e.waryCalls.Add(-1)
	return true
}

func (e *Engine) launchPlan(c *call.Call, common *kernels.Collective, d division, kernel driver.Kernel, o *order) error {
	p, source := e.programOf(c), c.Route.Program
	if err := e.install(p, &common.Comm, o); err != nil {
		return err
	}
	args := &e.args.plan
	*args = kernels.PlanArgs{
		Collective: *common, Program: p.address, Records: uint32(p.records),
		Channels: uint32(len(source.Channels)), ChunksPerPart: uint32(source.ChunksPerPart), ChunkBits: uint32(chunkBits(source)),
		Premultiplied: flag(c.Form&call.PreMultiplied != 0), Scalar: c.Scalar, DeviceScalar: c.DeviceScalar,
		RosterPerChannel: flag(len(p.rosters) > 1), Bundled: flag(source.Bundle > 1), Format: uint32(c.Format()),
		Residual: c.Addend.Device,
	}
	if source.Scratch > 0 {
		args.OwnColumn = e.table.Column(conn.Collectives, e.rank)
	}
	if c.Layout != nil {
		if err := e.passLayout(c, args, o.stream); err != nil {
			return err
		}
	}
	if e.streamWaits != nil {
		return e.streamWaits.launchPlan(args, c.Route.Program, d.blocks, o.stream)
	}
	return e.device.Launch(kernel, d.blocks, d.threads, kernels.Argument(args), o.stream)
}

// passLayout points the kernel to per-rank counts, first putting them on the device if they are not.
func (e *Engine) passLayout(c *call.Call, args *kernels.PlanArgs, stream driver.Stream) error {
	inputParts, outputParts := c.Collective.Parts(e.sizes.Ranks)
	args.Parts = [2]uint32{uint32(inputParts), uint32(outputParts)}
	args.Limit = [2]uint64{uint64(c.Src.Bytes / c.Type.Size()), uint64(c.Dst.Bytes / c.Type.Size())}
	args.Counts, args.Offsets = c.Layout.Counts, c.Layout.Offsets
	if args.Counts[plan.Input] != 0 {
		return nil
	}
	store := &e.args.store
	store.To, store.Count = e.state.layout, 0
	next := func() driver.Ptr { return store.To + 8*uintptr(store.Count) }
	var err error
	flush := func() {
		err = cmp.Or(err, e.device.Launch(e.device.kernels.StoreWords, 1, e.sizes.Threads, kernels.Argument(store), stream))
		store.To, store.Count = next(), 0
	}
	put := func(value int) {
		if int(store.Count) == len(store.Words) {
			flush()
		}
		store.Words[store.Count] = uint64(value)
		store.Count++
	}
	for place, parts := range c.Layout.Parts {
		args.Counts[place] = next()
		for i := range args.Parts[place] {
			put(partAt(parts, int(i)).Count)
		}
		args.Offsets[place] = next()
		for i := range args.Parts[place] {
			put(partAt(parts, int(i)).Offset)
		}
	}
	flush()
	return err
}

// partAt takes the parts of a buffer that the rank may not have.
func partAt(parts []call.Part, i int) call.Part {
	if i < len(parts) {
		return parts[i]
	}
	return call.Part{}
}

// describeBuffers takes nil for a buffer that no peer needs.
func (e *Engine) describeBuffers(src, dst *call.Region) kernels.BufferDescriptor {
	buffers := kernels.BufferDescriptor{Shifts: e.registry.Shifts(), Drawn: e.state.drawn}
	for place, region := range [...]*call.Region{plan.Input: src, plan.Output: dst} {
		if buffers.Row[place] = kernels.Unneeded; region != nil {
			buffers.Row[place] = uint32(e.registry.Row(region, true))
		}
	}
	return buffers
}

func (e *Engine) launchCompressed(c *call.Call, common *kernels.Collective, d division, o *order) error {
	if err := e.install(e.programOf(c), &common.Comm, o); err != nil {
		return err
	}
	stream := o.stream
	share, total := c.Share(e.sizes.Ranks)
	args, kind := &e.args.compress, c.Collective
	*args = kernels.CompressArgs{
		Collective: *common, Share: uint64(share), Total: uint64(total),
		Length: uint32(d.sliceBytes / c.Type.Size()), Format: uint32(c.Format()),
		Offers: flag(kind != plan.AllGather), Sums: flag(kind.Reduces()),
		Spreads: flag(kind == plan.AllReduce || kind == plan.AllGather), Collects: flag(kind != plan.ReduceScatter),
	}
	if err := e.device.Launch(e.device.kernels.Compress, d.blocks, d.threads, kernels.Argument(args), stream); err != nil || e.streamWaits == nil {
		return err
	}
	return e.streamWaits.ringPeers(args.Comm, stream)
}
