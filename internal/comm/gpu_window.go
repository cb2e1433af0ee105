package comm

import (
	"context"
	"errors"
	"slices"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/plan"
)

// noKey stands for a part of a window that no peer has mapped.
const noKey = -1

// openGPUSignals is collective, on all ranks if any has a GPU.
func (r *Rank) openGPUSignals(ctx context.Context) error {
	var own call.Region
	var failure error
	var peers []int
	if r.GPU != nil {
		var block *mem.Block
		if block, failure = r.GPU.PrepareSignals(); failure == nil {
			own = call.Region{Device: block.Address, Bytes: block.Bytes}
		}
		peers = r.Connections.Transports.Peers(r.Group.Rank(), algo.Fabric, algo.PCIe)
	}
	counters, reached, err := r.mapAmong(ctx, peers, &call.Window{Bases: make([]uintptr, r.Group.Size())}, own, failure)
	if err != nil || r.GPU == nil {
		return err
	}
	r.signalled = slices.DeleteFunc(peers, func(peer int) bool {
		return counters.Bases[peer] == 0 || !slices.Contains(reached[peer], r.Group.Rank())
	})
	r.GPU.OpenSignals(counters)
	if !counters.Complete || !r.suitsCopyEngines() {
		return nil
	}
	boards, err := r.shareMemory(ctx, gpu.BoardBytes(r.Group.Size()))
	if err != nil {
		return err
	}
	return agree.Succeeded(ctx, r.Group, r.GPU.OpenMeetings(boards))
}

// suitsCopyEngines reports whether all ranks are on one host, and no two share a GPU context, in which a stream that waits
// would hold up the peer's. Every rank must have a GPU.
func (r *Rank) suitsCopyEngines() bool {
	peers := r.Group.Peers()
	for a := range peers {
		for b := range a {
			if peers[a].Host != peers[b].Host || peers[a].Process == peers[b].Process && r.devices[a].UUID == r.devices[b].UUID {
				return false
			}
		}
	}
	return len(peers) > 1
}

// signalsInGPUMemory reports whether the GPUs of this rank and a peer count each other's signals themselves.
func (r *Rank) signalsInGPUMemory(peer int) bool {
	return r.GPU != nil && (peer == r.Group.Rank() || slices.Contains(r.signalled, peer))
}

// mapOnGPUs is collective, on all ranks if any has a GPU. It sets the Bases of the peers that this rank's GPU can write.
func (r *Rank) mapOnGPUs(ctx context.Context, shared *call.Window, own call.Region) (unmap func(context.Context) error, err error) {
	w, _, err := r.mapAmong(ctx, r.signalled, shared, own, nil)
	if err != nil || r.GPU == nil {
		return func(context.Context) error { return nil }, err
	}
	r.GPU.OpenWindow(w)
	return func(ctx context.Context) (err error) {
		if r.GPU.CloseWindow(w); w.Own != nil {
			err = r.registry.Release(ctx, w.Own, r.GPU.AwaitEvent)
		}
		for _, m := range w.Peers {
			if m != nil {
				m.AwaitUnmap(ctx)
			}
		}
		return err
	}, nil
}

// mapAmong is collective, and offers this rank's memory to some peers. It also returns whose memory each rank has mapped.
func (r *Rank) mapAmong(ctx context.Context, peers []int, shared *call.Window, own call.Region, failure error,
) (_ *gpu.Window, reached [][]int, err error) {
	w, key := &gpu.Window{Window: shared}, noKey
	if r.GPU != nil && own.Bytes > 0 {
		if w.Own, failure = r.registry.RegisterWindow(own.Device, own.Bytes, peers); failure == nil {
			r.awaitOffer(ctx, w.Own)
			key, w.Bases[r.Group.Rank()] = w.Own.Key(), own.Device
		}
	}
	defer func() {
		if err != nil && w.Own != nil {
			err = errors.Join(err, r.registry.Release(ctx, w.Own, r.GPU.AwaitEvent))
		}
	}()
	keys, err := agree.Exchange(ctx, r.Group, key, failure)
	if err != nil {
		return nil, nil, err
	}
	machine := r.Connections.Transports.Machine(r.Group.Rank())
	w.Peers = make([]*mem.Mapping, len(machine))
	var mapped []int
	for _, peer := range peers {
		if m := r.registry.MappingOf(peer, keys[peer]); m != nil {
			w.Peers[slices.Index(machine, peer)], w.Bases[peer], mapped = m, m.Address(), append(mapped, peer)
		}
	}
	if reached, err = agree.Exchange(ctx, r.Group, mapped, nil); err != nil {
		return nil, nil, err
	}
	w.Complete = !slices.ContainsFunc(reached, func(peers []int) bool { return len(peers) < len(reached)-1 })
	return w, reached, nil
}

// launchOneSided queues puts to mapped windows, and signals and waits that are counted in the GPUs' memory.
func (r *Rank) launchOneSided(_ context.Context, calls []call.OneSided, streams []uintptr) error {
	return r.GPU.LaunchOneSided(calls, streams)
}

// CTAPolicy says whether a collective on a window runs on the copy engines, and so uses no multiprocessor.
type CTAPolicy uint8

// The policies. The zero value follows the communicator's.
const (
	InheritCTAs CTAPolicy = iota
	UseCTAs
	ZeroCTAs
)

// routeToCopyEngines reports whether the policy sends a call there. One that names its algorithm or protocol keeps its kernel.
func (r *Rank) routeToCopyEngines(c *call.Call, o *Options) bool {
	zero := o.CTAPolicy == ZeroCTAs || o.CTAPolicy == InheritCTAs && r.config.ZeroCTA
	if !zero || o.Algorithm != plan.AnyAlgorithm || o.Protocol != plan.AnyProtocol || !r.GPU.FitsCopyEngines(c) {
		return false
	}
	c.Algorithm, c.Protocol, c.Kernel = plan.DDAFlat, plan.Simple, call.CopyEngines
	return true
}
