package gpu

import (
	"cmp"
	"slices"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
)

const (
	// A call of more than fusedBytes repays a launch of its own, whose kernel moves data faster.
	fusedBytes = 1 << 20
	// A launch saves a wait by sending whole buffers to every peer, if that adds at most oneShotBytes for each block.
	oneShotBytes = 48 << 10
	// fusedSliceGrain is the least that is worth a block.
	fusedSliceGrain = 2 << 10
)

// Fuse marks the collectives of a group that share a launch with the next one. Every rank must have the same group.
// Sends and receives, which may differ between the ranks, play no part.
func (e *Engine) Fuse(calls []call.Call) {
	if e.sizes.InlineBlocks == 0 || e.sizes.Ranks == 1 || e.streamWaits != nil || e.sizes.HostPeers != nil {
		return
	}
	var room [kernels.GroupCapacity]*call.Call
	var read, written hull
	run := room[:0]
	for i := range calls {
		c := &calls[i]
		if c.IsTransfer() {
			continue
		}
		fits := e.canFuse(c)
		if !fits || len(run) == cap(run) || (written.meets(&c.Src) || read.meets(&c.Dst)) && dependsOn(c, run) {
			markFused(run)
			run, read, written = run[:0], hull{}, hull{}
		}
		if fits {
			run, read, written = append(run, c), read.with(&c.Src), written.with(&c.Dst)
		}
	}
	markFused(run)
}

// hull is the shortest range that covers some buffers. It spares most calls a comparison with each earlier one.
type hull struct{ start, end driver.Ptr }

func (h hull) with(r *call.Region) hull {
	if r.Bytes == 0 {
		return h
	}
	return hull{min(cmp.Or(h.start, r.Device), r.Device), max(h.end, r.Device+uintptr(r.Bytes))}
}

func (h hull) meets(r *call.Region) bool {
	return max(h.start, r.Device) < min(h.end, r.Device+uintptr(r.Bytes))
}

// canFuse keeps to the algorithms that join all pairs and add in rank order, as the kernel does.
func (e *Engine) canFuse(c *call.Call) bool {
	entry := algo.Of(c.Algorithm)
	return c.Collective <= plan.Scatter && c.Form == 0 && c.Epilogue == 0 && c.Kernel != call.CopyEngines &&
		entry != nil && entry.AllPairs && entry.RankOrder && longerBytes(e.sizes, c) <= fusedBytes
}

// dependsOn sees only this rank's buffers. Ranks that give different answers fail with a mismatch, and not with wrong
// results. Benchmarks repeat a reduce on one buffer, which only its root would see.
func dependsOn(c *call.Call, earlier []*call.Call) bool {
	return slices.ContainsFunc(earlier, func(other *call.Call) bool {
		repeats := c.Collective == plan.Reduce && other.Collective == plan.Reduce && c.Root == other.Root
		return !repeats && (changesInput(other, c) || changesInput(c, other))
	})
}

// changesInput knows that a call which copies in place leaves its own input as it is. That matters if only some ranks
// would see the overlap, as with a root.
func changesInput(writer, reader *call.Call) bool {
	if !overlap(&writer.Dst, &reader.Src) {
		return false
	}
	if writer.Collective.Reduces() || writer.Collective == plan.AllToAll || !writer.Collective.Rooted() && !reader.Collective.Rooted() {
		return true
	}
	end := func(r *call.Region) uintptr { return r.Device + uintptr(r.Bytes) }
	return max(writer.Dst.Device, reader.Src.Device) < writer.Src.Device || min(end(&writer.Dst), end(&reader.Src)) > end(&writer.Src)
}

func overlap(a, b *call.Region) bool { return hull{a.Device, a.Device + uintptr(a.Bytes)}.meets(b) }

// markFused takes away the calls' routes, which leaves them the slots of all pairs.
func markFused(run []*call.Call) {
	if len(run) < 2 {
		return
	}
	for i, c := range run {
		if c.Kernel, c.Route = call.Grouped, nil; i < len(run)-1 {
			c.Form |= call.FusedWithNext
		}
	}
}

// launchFused takes the calls that Fuse has marked one by one, and launches them with the last.
func (e *Engine) launchFused(c *call.Call, o *order) error {
	if e.args.fused = append(e.args.fused, *c); c.Form&call.FusedWithNext != 0 {
		return nil
	}
	calls, args := e.args.fused, &e.args.group
	e.args.fused = calls[:0]
	e.describeGroup(args, calls)
	blocks, length := e.sizes.Blocks, max(1, int(args.StreamBytes))
	kernel, protocol := e.device.kernels.Group, plan.Simple
	if args.Shots == 1 && e.takesFlags(calls, length) {
		kernel, protocol = e.device.kernels.FlaggedGroup, plan.LL
	}
	slotsAt, slotBytes := e.sizes.Slots(protocol) // half of a slot is for results, or for flags
	rounds := call.CeilDiv(length, blocks*slotBytes/2)
	sliceBytes := min(slotBytes/2, call.RoundUp(call.CeilDiv(length, blocks*rounds), fusedSliceGrain))
	args.Collective = kernels.Collective{
		Comm: e.comm(conn.Collectives), Shape: args.Calls[0].Shape, Hash: args.Calls[0].Hash,
		SliceBytes: uint32(sliceBytes), Slices: uint32(call.CeilDiv(length, sliceBytes)),
	}
	args.SlotsAt, args.SlotBytes = uint32(slotsAt), uint32(slotBytes)
	if blocks = min(blocks, int(args.Slices)); blocks > 1 && e.awaitsPeers(&calls[0], o) {
		if err := e.device.Launch(e.device.kernels.AwaitPeers, 1, e.sizes.Threads, kernels.Argument(&args.Collective), o.stream); err != nil {
			return err
		}
		args.Recorded = 1
	}
	return e.device.Launch(kernel, blocks, e.sizes.Threads, kernels.Argument(args), o.stream)
}

// takesFlags reports whether the stream fits one round of the LL protocol, and its flags cost less than half a wait.
func (e *Engine) takesFlags(calls []call.Call, streamBytes int) bool {
	_, slotBytes := e.sizes.Slots(plan.LL)
	for i := range calls {
		if calls[i].Protocol != plan.LL {
			return false
		}
	}
	return 2*streamBytes <= e.sizes.Blocks*slotBytes && 2*streamBytes*(e.sizes.Ranks-1) <= e.bytesPerWait()
}

// bytesPerWait returns what the links carry during one round trip.
func (e *Engine) bytesPerWait() int {
	return int(e.sizes.Slowest.EgressGBps * e.sizes.Slowest.RoundTrip * 1e3)
}

// takesTwoShots weighs the bytes that one shot adds against those that the links carry during another wait.
func (e *Engine) takesTwoShots(calls []call.Call) bool {
	added := 0
	for i := range calls {
		if hasTwoShotForm(calls[i].Collective) {
			added += calls[i].PartBytes() * (e.sizes.Ranks - 2)
		}
	}
	return added > min(e.sizes.Blocks*oneShotBytes, e.bytesPerWait())
}

func hasTwoShotForm(c plan.Collective) bool {
	return c == plan.AllReduce || c == plan.Reduce || c == plan.Broadcast
}

func (e *Engine) describeGroup(args *kernels.GroupArgs, calls []call.Call) {
	twoShots := e.takesTwoShots(calls)
	args.Count, args.Shots, args.GroupHash, args.StreamBytes = uint32(len(calls)), 1+flag(twoShots), 0, 0
	clear(args.BytesSent[:])
	for i := range calls {
		c, g := &calls[i], &args.Calls[i]
		shape := c.Pack()
		*g = kernels.GroupedCall{
			Shape: shape, Hash: shape.Hash(), Buffer: [2]driver.Ptr{c.Src.Device, c.Dst.Device},
			Start: args.StreamBytes, ChunkBytes: uint32(c.PartBytes()), Bytes: uint32(longerBytes(e.sizes, c)),
			Type: uint8(c.Type), Op: uint8(c.Op), Divisor: uint8(c.Divisor(e.sizes.Ranks)), Root: uint32(c.Root),
		}
		e.assignRoles(g, c, twoShots && hasTwoShotForm(c.Collective))
		args.StreamBytes += uint32(call.RoundUp(int(g.ChunkBytes), conn.PackBytes))
		args.GroupHash = call.Packed{Kind: args.GroupHash, Count: g.Hash}.Hash()
		for peer := range e.sizes.Ranks {
			args.BytesSent[peer] += g.BytesSent(e.rank, peer)
		}
	}
}

func (e *Engine) assignRoles(g *kernels.GroupedCall, c *call.Call, twoShots bool) {
	all, root := uint8(1<<e.sizes.Ranks-1), uint8(1)<<c.Root
	var allAtRoot uint8
	if e.rank == int(c.Root) {
		allAtRoot = all
	}
	inputParts, outputParts := c.Collective.Parts(e.sizes.Ranks)
	g.Pattern = uint8(kernels.SendsEach*flag(inputParts > 1 || twoShots) | kernels.Reduces*flag(c.Collective.Reduces()) |
		kernels.KeepsEach*flag(outputParts > 1))
	g.Roles = kernels.Roles{Targets: all, Sources: all}
	switch {
	case c.Collective == plan.Broadcast, c.Collective == plan.Scatter:
		g.Targets, g.Sources = allAtRoot, root
	case c.Collective.Rooted() && !twoShots:
		g.Targets, g.Sources = root, allAtRoot
	}
	if !twoShots {
		return
	}
	g.ChunkBytes, g.Readers, g.Owners = uint32(call.AlignedChunkBytes(c.PartBytes(), e.sizes.Ranks)), all, all
	if c.Collective == plan.Reduce {
		g.Readers, g.Owners = root, allAtRoot
	}
}
