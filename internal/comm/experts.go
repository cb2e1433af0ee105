package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// Experts is a rank's part in one set of experts. Its methods stand behind the Go API, and are documented there.
type Experts struct {
	comm *Comm
	set  call.ExpertSet
	// One of these is nil.
	host *host.Experts
	gpu  *gpu.Experts

	// mu is held for the length of a call, since all its steps use the one workspace. It guards what follows.
	mu        sync.Mutex
	closed    bool
	workspace Buffer
	layouts   [2]Layout
	call      call.ExpertCall
	// stream is that of the call, on a GPU.
	stream uintptr
}

// NewExperts is collective. A rank with a bad argument still takes part, so that the others fail too.
func (c *Comm) NewExperts(ctx context.Context, stated call.ExpertConfig, onDevice bool) (*Experts, error) {
	if err := c.ready(ctx); err != nil {
		return nil, err
	}
	r := c.parts
	r.control.Lock()
	defer r.control.Unlock()
	r.expertSetsMade++
	x := &Experts{comm: c, set: call.ExpertSet{ExpertConfig: stated, Ranks: c.size, Rank: c.rank, Number: r.expertSetsMade}}
	failure := cmp.Or(checkExpertConfig(&x.set), c.checkExpertPlace(onDevice))
	if failure == nil && onDevice && r.suspended.Load() {
		failure = fault.Invalidf("the communicator is suspended; resume it first")
	}
	if failure == nil && onDevice {
		failure = r.GPU.Drain(ctx) // loading kernels may wait for those that run
	}
	name := fmt.Sprintf("NewExperts(%v)", x.set.ExpertConfig)
	if onDevice && !r.mixed {
		name += " on GPUs"
	}
	err := r.together(ctx, name, 0, failure, func(ctx context.Context, _ []int) error {
		err := agree.Succeeded(ctx, r.Group, x.open(onDevice))
		if err == nil && r.devices.any() {
			err = agree.Succeeded(ctx, r.Group, x.mapPeers(ctx))
		}
		if err != nil {
			_ = x.free(ctx) // the first error is the one that matters
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	r.listExperts(append(r.experts(), x))
	return x, nil
}

// HasGPU reports whether the rank has one.
func (c *Comm) HasGPU() bool { return c != nil && c.parts.GPU != nil }

func (c *Comm) checkExpertPlace(onDevice bool) error {
	switch {
	case onDevice && c.parts.GPU == nil:
		return errNoGPU()
	case !onDevice && c.parts.GPU != nil && c.parts.mixed:
		return fault.Invalidf("some ranks have no GPU, so those that have one must keep their experts on it")
	}
	return nil
}

func (x *Experts) open(onDevice bool) (err error) {
	engine := x.comm.parts.GPU
	x.set.Fused = onDevice && !x.comm.parts.mixed && engine.FusesExperts()
	x.set.Lay()
	x.workspace = Buffer{Count: x.set.WorkspaceBytes, Traits: Traits{reduce.Uint8, onDevice, true}}
	if onDevice {
		x.gpu, err = engine.NewExperts(&x.set)
	} else if x.host, err = host.NewExperts(&x.set); err == nil {
		x.workspace.Host = x.host.Workspace()
	}
	return err
}

func (x *Experts) mapPeers(ctx context.Context) error {
	if x.gpu == nil {
		return nil
	}
	x.workspace.Device = x.gpu.Workspace()
	return x.gpu.MapPeers(ctx)
}

// free is collective. Freeing waits for every kernel of a context, so no peer launches until all are done.
func (x *Experts) free(ctx context.Context) (err error) {
	x.closed = true
	group := x.comm.parts.Group
	if x.gpu == nil {
		err = agree.Succeeded(ctx, group, x.host.Free())
	} else if err = agree.Succeeded(ctx, group, x.gpu.UnmapPeers()); err == nil {
		return agree.Succeeded(ctx, group, x.gpu.Free())
	}
	if err != nil {
		return err
	}
	return agree.Succeeded(ctx, group, nil)
}

// Close is collective.
func (x *Experts) Close(ctx context.Context) error {
	if err := x.ready(ctx); err != nil {
		return err
	}
	r := x.comm.parts
	r.control.Lock()
	defer r.control.Unlock()
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.closed {
		return nil
	}
	var failure error
	if x.gpu != nil {
		failure = r.GPU.Drain(ctx)
	}
	name := fmt.Sprintf("Close of set %d of experts", x.set.Number)
	return r.together(ctx, name, 0, failure, func(ctx context.Context, _ []int) error {
		r.listExperts(slices.DeleteFunc(r.experts(), func(other *Experts) bool { return other == x }))
		return x.free(ctx)
	})
}

// experts returns a copy of the list of open sets, which only holders of the control lock replace.
func (r *Rank) experts() []*Experts {
	if list := r.expertSets.Load(); list != nil {
		return slices.Clone(*list)
	}
	return nil
}

func (r *Rank) listExperts(list []*Experts) { r.expertSets.Store(&list) }

// freeExperts follows the end of all calls. Memory on a GPU goes with the rank's heap.
func (r *Rank) freeExperts() (err error) {
	for _, x := range r.experts() {
		x.mu.Lock()
		if x.closed = true; x.host != nil {
			err = errors.Join(err, x.host.Free())
		}
		x.mu.Unlock()
	}
	r.listExperts(nil)
	return err
}

// Set returns what the ranks have stated, and what follows from it.
func (x *Experts) Set() *call.ExpertSet { return &x.set }

func (x *Experts) ready(ctx context.Context) error {
	if x == nil {
		return fault.Invalidf("the experts are nil; make them with NewExperts")
	}
	return x.comm.ready(ctx)
}

// Do makes a call.
func (x *Experts) Do(ctx context.Context, r *ExpertRequest, o *Options) error {
	if err := x.ready(ctx); err != nil {
		return err
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	defer func() { x.call = call.ExpertCall{} }()
	if err := cmp.Or(x.checkOptions(o), x.check(r)); err != nil {
		return err
	}
	if o.Explain {
		o.Choice = x.choice()
	}
	if x.gpu == nil {
		return x.run(ctx)
	}
	x.stream = x.comm.stream(o)
	return x.comm.queue(ctx, x.stream, !o.HasStream, o.Handle, func() error { return x.run(ctx) })
}

func (x *Experts) choice() Choice {
	// Like an exchange, it talks to every peer.
	exchange := call.Call{Shape: call.Shape{Algorithm: plan.DDAFlat, Protocol: plan.Simple}, Kernel: call.InlineExchange}
	choice := x.comm.parts.choiceOf(&exchange, x.gpu != nil)
	if x.set.Fused {
		choice.Kernel = "experts"
	} else if x.gpu != nil {
		choice.Kernel = "experts-in-steps"
	}
	return choice
}

func (x *Experts) run(ctx context.Context) error {
	set := &x.set
	switch x.call.Collective {
	case plan.Combine:
		return x.move(ctx, call.PackRows, set.ExpertSide, set.TokenSide, call.AddRows)
	case plan.Dispatch:
		if !set.Fused {
			if err := x.share(ctx, call.ListEntries, set.Entries, reduce.Int32); err != nil {
				return err
			}
		}
		return x.move(ctx, call.PackTokens, set.TokenSide, set.ExpertSide, call.UnpackTokens)
	}
	// A weight's gradient is worked out beside its expert's output. All other ranks add a zero to it.
	if err := x.move(ctx, call.PackTokens, set.TokenSide, set.ExpertSide, call.UnpackTokens); err != nil {
		return err
	}
	if err := x.share(ctx, call.ListWeights, set.Weights, reduce.Float32); err != nil {
		return err
	}
	dots := Request{Collective: plan.ReduceScatter, Dst: x.part(set.OwnDots, reduce.Float32), Src: x.part(set.Dots, reduce.Float32)}
	if err := x.stepThen(ctx, call.WeighRows, &dots); err != nil {
		return err
	}
	return x.step(call.TakeDots)
}

func (x *Experts) part(part call.Part, t reduce.Type) Buffer {
	return x.workspace.Sub(part.Offset, part.Offset+part.Count).As(t)
}

// share has a step write this rank's share of a part of the workspace, and gathers the other ranks'.
func (x *Experts) share(ctx context.Context, list call.ExpertStep, part call.Part, t reduce.Type) error {
	all := x.part(part, t)
	each := all.Count / x.set.Ranks
	return x.stepThen(ctx, list, &Request{Collective: plan.AllGather, Dst: all, Src: all.Sub(x.set.Rank*each, (x.set.Rank+1)*each)})
}

// move carries tokens or rows between the ranks. The all-to-all has the type of the rows, so that ranks which differ
// in it have a mismatch.
func (x *Experts) move(ctx context.Context, pack call.ExpertStep, from, to call.Part, unpack call.ExpertStep) error {
	if x.set.Fused {
		return x.gpu.LaunchFused(&x.call, x.stream)
	}
	words, ranks := x.part(x.set.Layouts, reduce.Int64), x.set.Ranks
	x.layouts = [2]Layout{
		plan.Input:  {words.Sub(0, ranks), words.Sub(ranks, 2*ranks)},
		plan.Output: {words.Sub(2*ranks, 3*ranks), words.Sub(3*ranks, 4*ranks)},
	}
	t := x.call.RowType
	request := Request{Collective: plan.AllToAll, Dst: x.part(to, t), Src: x.part(from, t), Varying: true, Layouts: &x.layouts}
	if err := x.stepThen(ctx, pack, &request); err != nil {
		return err
	}
	return x.step(unpack)
}

// stepThen fails the communicator for any error of the collective, since the call is half made by then.
func (x *Experts) stepThen(ctx context.Context, step call.ExpertStep, collective *Request) error {
	if err := x.step(step); err != nil {
		return err
	}
	err := x.comm.Do(ctx, collective, &Options{Stream: x.stream, HasStream: x.gpu != nil, Compression: config.CompressOff})
	switch monitor := x.comm.parts.Monitor; {
	case err == nil || x.comm.Err() != nil:
		return err
	case ctx.Err() != nil:
		return monitor.GiveUp(ctx.Err())
	default:
		return monitor.Fail(err)
	}
}

func (x *Experts) step(step call.ExpertStep) error {
	if x.gpu != nil {
		return x.gpu.LaunchStep(&x.call, step, x.stream)
	}
	if err := x.host.Step(&x.call, step); err != nil {
		return x.comm.parts.Monitor.Fail(err)
	}
	return nil
}
