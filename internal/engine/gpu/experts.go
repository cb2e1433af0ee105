package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/plan"
)

// roundBytes is about what a block moves in one round of a fused kernel. It makes the round's waits a small part of it.
const roundBytes = 512 << 10

// expertService offers the region of the set of experts that is being made.
const expertService = bootstrap.Service[struct{}, mem.Offer](8)

// Experts runs the calls of one set of experts.
type Experts struct {
	engine  *Engine
	set     *call.ExpertSet
	kernels kernels.Experts
	blocks  int
	// own is the workspace, and then the region of a fused set. mapped is the peers' regions.
	own, mapped []*mem.Block
	// The engine's lock guards args.
	args kernels.ExpertArgs
}

// FusesExperts reports whether a dispatch or a combine can be one kernel. The answer is the same on every rank.
func (e *Engine) FusesExperts() bool {
	used := e.table.Transports.Used()
	return !used[algo.SharedHost] && !used[algo.Network] && e.streamWaits == nil
}

// NewExperts involves no other rank, but may wait for every kernel of the context. Free must follow, even if it fails.
func (e *Engine) NewExperts(set *call.ExpertSet) (x *Experts, err error) {
	columns := call.CeilDiv(set.RowBytes(), e.sizes.RowBytes())
	x = &Experts{engine: e, set: set, blocks: min(e.sizes.Blocks, set.MaxTokens*max(set.Ranks, columns))}
	if x.kernels, err = kernels.LoadExperts(e.device, e.device.compiling); err != nil {
		return x, err
	}
	workspace, err := x.allocate(set.WorkspaceBytes)
	if err != nil {
		return x, err
	}
	at := func(part call.Part) driver.Ptr { return workspace.Address + uintptr(part.Offset) }
	x.args = kernels.ExpertArgs{
		Collective: kernels.Collective{Comm: e.comm(conn.Collectives), Type: uint32(set.Type)},
		Experts:    uint32(set.Experts), Local: uint32(set.Local()), TopK: uint32(set.TopK), Hidden: uint32(set.Hidden),
		MaxTokens: uint32(set.MaxTokens), MaxRows: uint32(set.MaxRows), Ranks: uint32(set.Ranks), Rank: uint32(set.Rank), Seal: set.Seal,
		EntriesBytes: uint32(set.EntriesBytes()), RowBytes: uint32(set.RowBytes()), Columns: uint32(columns),
		Entries: at(set.Entries), Layouts: at(set.Layouts), TokenSide: at(set.TokenSide), ExpertSide: at(set.ExpertSide),
		AllWeights: at(set.Weights), Dots: at(set.Dots), OwnDots: at(set.OwnDots),
	}
	if set.Fused {
		err = x.offerRegion()
	}
	return x, err
}

func (x *Experts) allocate(bytes int) (*mem.Block, error) {
	block, err := x.engine.heap.Alloc(mem.Scratch, bytes)
	if err != nil {
		return nil, fmt.Errorf("cannot allocate %d bytes for %v: %w", bytes, x.set.ExpertConfig, err)
	}
	x.own = append(x.own, block)
	return block, nil
}

func (x *Experts) offerRegion() error {
	set, group := x.set, x.engine.table.Group
	// For each token of a round, a slot has room for one from every rank, or for all its rows and their addresses.
	parts := max(set.Ranks, set.TopK)
	tokenBytes := parts * set.RowBytes()
	tokens := min(max(1, roundBytes/tokenBytes), call.CeilDiv(set.MaxTokens, x.blocks))
	slotBytes := call.RoundUp(tokens*(tokenBytes+8*set.TopK), 256)
	few := min(set.MaxTokens, kernels.FewTokens, kernels.MaxFewEntries/(set.Ranks*set.TopK))
	flaggedBytes := 8*kernels.MaxFewEntries + call.CeilDiv(few*int(x.args.Columns), x.blocks)*parts*2*x.engine.sizes.RowBytes()
	blockBytes := flaggedBytes + kernels.ExpertSlots*slotBytes + call.RoundUp(set.Ranks*set.EntriesBytes(), 256)
	x.args.FewTokens, x.args.UnitParts, x.args.FlaggedBytes = uint32(few), uint32(parts), uint64(flaggedBytes)
	x.args.RoundTokens, x.args.RoundBytes, x.args.BlockBytes = uint32(tokens), uint64(slotBytes), uint64(blockBytes)
	region, err := x.allocate(x.blocks * blockBytes)
	if err != nil {
		return err
	}
	x.args.Regions[set.Rank] = region.Address
	offer, err := region.Offer(slices.ContainsFunc(x.peers(), func(peer int) bool { return !mem.SameProcess(group, peer) }))
	expertService.Serve(group, func(context.Context, int, struct{}, []*os.File) (mem.Offer, []*os.File, error) {
		return offer, offer.Handle.Files, nil
	})
	return err
}

func (x *Experts) peers() []int {
	return x.engine.table.Transports.Peers(x.set.Rank, algo.Fabric, algo.PCIe)
}

// MapPeers follows every rank's NewExperts.
func (x *Experts) MapPeers(ctx context.Context) error {
	if !x.set.Fused {
		return nil
	}
	group := x.engine.table.Group
	for _, peer := range x.peers() {
		offer, files, err := expertService.Call(ctx, group, peer, struct{}{}, nil)
		if err != nil {
			return err
		}
		offer.Handle.Files = files
		block, err := x.engine.heap.Map(offer, mem.SameProcess(group, peer))
		if offer.Handle.Close(); err != nil {
			return fmt.Errorf("cannot map the memory of rank %d: %w", peer, err)
		}
		x.mapped, x.args.Regions[peer] = append(x.mapped, block), block.Address
	}
	return nil
}

// UnmapPeers precedes every rank's Free. No kernel may be running.
func (x *Experts) UnmapPeers() error { return x.release(&x.mapped) }

// Free gives the rank's own memory back.
func (x *Experts) Free() error { return x.release(&x.own) }

func (x *Experts) release(blocks *[]*mem.Block) (err error) {
	for _, block := range *blocks {
		err = errors.Join(err, x.engine.heap.Release(block, true))
	}
	*blocks = nil
	return err
}

// Workspace returns the address of the set's workspace.
func (x *Experts) Workspace() driver.Ptr { return x.own[0].Address }

// LaunchStep queues one step of a call.
func (x *Experts) LaunchStep(c *call.ExpertCall, step call.ExpertStep, stream driver.Stream) error {
	return x.launch(c, stream, func(e *Engine, args *kernels.ExpertArgs, _ *order) error {
		args.Step = uint32(step)
		return e.device.Launch(x.kernels.Step, x.stepBlocks(), e.sizes.Threads, kernels.Argument(args), stream)
	})
}

// stepBlocks knows that a step waits for nobody, so that it may have the whole GPU unless the user has set a limit.
func (x *Experts) stepBlocks() int {
	if x.engine.table.Config.MaxBlocks != 0 {
		return x.blocks
	}
	return min(x.engine.device.Info().Processors, x.set.MaxTokens*x.set.Ranks)
}

// LaunchFused queues the kernel that moves a call's tokens or rows between the ranks of a fused set.
func (x *Experts) LaunchFused(c *call.ExpertCall, stream driver.Stream) error {
	return x.launch(c, stream, func(e *Engine, args *kernels.ExpertArgs, o *order) error {
		shape := c.Shape(x.set)
		args.Shape, args.Recorded = shape.Pack(), 0
		args.Hash = args.Shape.Hash()
		size := call.Call{Shape: call.Shape{Type: x.set.Type, Count: c.TokenCount * x.set.TopK * x.set.Hidden}}
		if x.blocks > 1 && e.awaitsPeers(&size, o) {
			if err := e.device.Launch(e.device.kernels.AwaitPeers, 1, e.sizes.Threads, kernels.Argument(&args.Collective), stream); err != nil {
				return err
			}
			args.Recorded = 1
		}
		if c.Collective != plan.Combine {
			args.Buffers.Row[plan.Input] = kernels.Unregistered
			return e.device.Launch(x.kernels.Dispatch, x.blocks, e.sizes.Threads, kernels.Argument(args), stream)
		}
		e.registry.BeginLaunch(o.capture != 0)
		args.Buffers = e.describeBuffers(&c.Rows, nil)
		return cmp.Or(e.device.Launch(x.kernels.Combine, x.blocks, e.sizes.Threads, kernels.Argument(args), stream), e.registry.EndLaunch(stream))
	})
}

// launch keeps the communicator's kernels in order, as Engine.Launch does.
func (x *Experts) launch(c *call.ExpertCall, stream driver.Stream, kernel func(*Engine, *kernels.ExpertArgs, *order) error) error {
	e := x.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := cmp.Or(e.monitor.Err(), e.checkResumed()); err != nil {
		return err
	}
	o, err := e.begin(stream)
	if err == nil {
		e.backlog.unknown.Store(true)
		x.describe(c)
		err = cmp.Or(kernel(e, &x.args, o), e.end(o))
	}
	if err != nil {
		return e.monitor.Fail(err)
	}
	return nil
}

func (x *Experts) describe(c *call.ExpertCall) {
	args, set := &x.args, x.set
	args.RowType, args.WireBytes = uint32(c.RowType), uint32(set.WireBytes(c.RowType))
	args.TokenCount, args.RowLimit, args.IndexBytes = uint32(c.TokenCount), uint32(c.RowLimit), uint32(c.IndexBytes)
	args.Tokens, args.IDs, args.Rows, args.Outputs = c.Tokens.Device, c.IDs.Device, c.Rows.Device, c.Outputs.Device
	args.Weights, args.Scales, args.WeightGradients = c.Weights.Device, c.Scales.Device, c.WeightGradients.Device
	word := func(offset int) driver.Ptr { return c.Routing.Device + 4*uintptr(offset) }
	args.Counts, args.Routing, args.Own = c.Counts.Device, word(0), word(set.Own)
	for order := range call.NumOrders {
		args.Places[order], args.Starts[order] = word(set.Places[order]), word(set.Starts[order])
	}
}
