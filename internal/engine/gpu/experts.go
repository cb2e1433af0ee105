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
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
)

// roundBytes is about what a block moves in one round of a fused kernel. It makes the round's waits a small part of it.
const roundBytes = 768 << 10

// expertService offers the region of the set of experts that is being made.
const expertService = bootstrap.Service[struct{}, mem.Offer](8)

// Experts runs the calls of one set of experts.
type Experts struct {
	engine  *Engine
	set     *call.ExpertSet
	kernels kernels.Experts
	blocks  int
	// A fused set has a region, its mappings of the peers', and a directory with the addresses of all.
	workspace, region, directory *mem.Block
	mapped                       []*mem.Block
	// The engine's lock guards args, and graphed, which says that a graph may have the address of the workspace.
	args    kernels.ExpertArgs
	graphed bool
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
	x.args = kernels.ExpertArgs{
		Collective: kernels.Collective{Comm: e.comm(conn.Collectives), Type: uint32(set.Type)},
		Experts:    uint32(set.Experts), Local: uint32(set.Local()), TopK: uint32(set.TopK), Hidden: uint32(set.Hidden),
		MaxTokens: uint32(set.MaxTokens), MaxRows: uint32(set.MaxRows), Ranks: uint32(set.Ranks), Rank: uint32(set.Rank), Seal: set.Seal,
		EntriesBytes: uint32(set.EntriesBytes()), RowBytes: uint32(set.RowBytes()), Columns: uint32(columns),
	}
	if set.Fused {
		x.layRegion()
		if x.directory, err = x.allocate(mem.Scratch, 8*set.Ranks); err != nil {
			return x, err
		}
		x.args.Regions = x.directory.Address
	}
	return x, x.Allocate()
}

// Allocate makes the rank's own memory, at first and after Suspend.
func (x *Experts) Allocate() (err error) {
	set, args := x.set, &x.args
	switch {
	case x.workspace != nil:
		err = x.engine.heap.Refill(x.workspace)
	case set.Fused:
		x.workspace, err = x.allocate(mem.Scratch, set.WorkspaceBytes)
	default:
		x.workspace, err = x.allocate(mem.Vacatable, set.WorkspaceBytes)
	}
	if err != nil {
		return err
	}
	at := func(part call.Part) driver.Ptr { return x.workspace.Address + uintptr(part.Offset) }
	args.Entries, args.Layouts, args.TokenSide, args.ExpertSide = at(set.Entries), at(set.Layouts), at(set.TokenSide), at(set.ExpertSide)
	args.AllWeights, args.Dots, args.OwnDots = at(set.Weights), at(set.Dots), at(set.OwnDots)
	if set.Fused {
		err = x.offerRegion()
	}
	return err
}

func (x *Experts) allocate(kind mem.Kind, bytes int) (*mem.Block, error) {
	block, err := x.engine.heap.Alloc(kind, bytes)
	if err != nil {
		return nil, fmt.Errorf("cannot allocate %d bytes for %v: %w", bytes, x.set.ExpertConfig, err)
	}
	return block, nil
}

func (x *Experts) layRegion() {
	set := x.set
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
}

func (x *Experts) regionBytes() int { return x.blocks * int(x.args.BlockBytes) }

func (x *Experts) offerRegion() (err error) {
	if x.region, err = x.allocate(mem.Scratch, x.regionBytes()); err != nil {
		return err
	}
	group := x.engine.table.Group
	offer, err := x.region.Offer(slices.ContainsFunc(x.peers(), func(peer int) bool { return !mem.SameProcess(group, peer) }))
	expertService.Serve(group, func(context.Context, int, struct{}, []*os.File) (mem.Offer, []*os.File, error) {
		return offer, offer.Handle.Files, nil
	})
	return err
}

func (x *Experts) peers() []int {
	return x.engine.table.Transports.Peers(x.set.Rank, algo.Fabric, algo.PCIe)
}

// MapPeers follows every rank's NewExperts or Allocate.
func (x *Experts) MapPeers(ctx context.Context) error {
	if !x.set.Fused {
		return nil
	}
	group, regions := x.engine.table.Group, make([]driver.Ptr, x.set.Ranks)
	regions[x.set.Rank] = x.region.Address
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
		x.mapped, regions[peer] = append(x.mapped, block), block.Address
	}
	return x.engine.heap.Upload(x.directory.Address, memory.Bytes(regions))
}

// UnmapPeers precedes every rank's Free or Suspend. No kernel may be running.
func (x *Experts) UnmapPeers() (err error) {
	for i := range x.mapped {
		err = errors.Join(err, x.release(&x.mapped[i]))
	}
	x.mapped = nil
	return err
}

// Free gives the rank's own memory back.
func (x *Experts) Free() error {
	return errors.Join(x.release(&x.workspace), x.release(&x.region), x.release(&x.directory))
}

// Suspend is Free, but for what graphs need until Allocate. A workspace that one has stays if it cannot be vacated.
func (x *Experts) Suspend() (err error) {
	switch {
	case x.workspace == nil:
	case x.graphed:
		err = x.engine.heap.Vacate(x.workspace)
	default:
		err = x.release(&x.workspace)
	}
	return errors.Join(err, x.release(&x.region))
}

// SuspendableBytes returns what Suspend would free, or has freed.
func (x *Experts) SuspendableBytes() int {
	x.engine.mu.Lock()
	defer x.engine.mu.Unlock()
	if _, vacates := x.engine.heap.Device.(driver.Vacater); x.graphed && (x.set.Fused || !vacates) {
		return x.regionBytes()
	}
	return x.regionBytes() + x.set.WorkspaceBytes
}

func (x *Experts) release(block **mem.Block) (err error) {
	if *block != nil {
		err, *block = x.engine.heap.Release(*block, true), nil
	}
	return err
}

// Workspace returns the address of the set's workspace, which Allocate may change.
func (x *Experts) Workspace() driver.Ptr { return x.workspace.Address }

// LaunchStep queues one step of a call.
func (x *Experts) LaunchStep(c *call.ExpertCall, step call.ExpertStep, stream driver.Stream) error {
	return x.launch(c, stream, func(e *Engine, args *kernels.ExpertArgs, o *order) error {
		args.Step, x.graphed = uint32(step), x.graphed || o.capture != 0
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
