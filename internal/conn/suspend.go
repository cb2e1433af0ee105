package conn

import (
	"context"
	"errors"
	"maps"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/mem"
)

// Kernels find slots only through the columns. So empty ones can be freed and made again elsewhere, and a graph that was
// captured before still replays. Flags and counts stay.

// freesNetwork reports whether Suspend also frees the slots across the network. It does not if some ranks have no GPU, since
// their links cannot be connected again.
func (t *Table) freesNetwork() bool { return t.HostPeers == nil && t.Transports.Used()[algo.Network] }

func (t *Table) keepsSlots(peer int) bool { return t.To(peer) == algo.Network && !t.freesNetwork() }

// AwaitEmpty is collective, and waits for all kernels. It refuses if a send has ended whose data still lies in the
// slots that Suspend frees.
func (t *Table) AwaitEmpty(ctx context.Context) error {
	sent, received, failure := t.countSlices()
	sentBy, err := agree.Exchange(ctx, t.Group, sent, failure)
	if err != nil {
		return err
	}
	for peer := range t.size {
		if sentBy[peer][t.rank] != received[peer] {
			failure = fault.Invalidf("rank %d has yet to receive what rank %d has sent; receive it, and then suspend", t.rank, peer)
			break
		}
	}
	return agree.Succeeded(ctx, t.Group, failure)
}

// countSlices returns, by peer, how many slices of transfers have passed through those slots once all kernels have ended.
func (t *Table) countSlices() (sent, received map[int]uint32, err error) {
	if t.Heap == nil {
		return nil, nil, nil
	}
	if err := t.Heap.AwaitKernels(); err != nil {
		return nil, nil, err
	}
	sent, received = map[int]uint32{}, map[int]uint32{}
	counters, first := make([]kernels.Counters, t.Sizes.WideBlocks), uint32(call.FirstCount)
	for peer := range t.size {
		c := t.column(Transfers, peer)
		if c == nil || t.keepsSlots(peer) {
			continue
		}
		if err := t.readCounters(c, counters); err != nil {
			return nil, nil, err
		}
		for _, block := range counters {
			sent[peer] += block.Sent - first
			received[peer] += block.Received - first
		}
	}
	return sent, received, nil
}

// Suspend is collective, follows AwaitEmpty, and frees the slots. No kernel may be launched until
// Resume has succeeded.
func (t *Table) Suspend(ctx context.Context) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.suspendedBytes.Store(int64(t.SuspendableBytes()))
	t.suspended = t.forgetSlots()
	return t.freeSlots(ctx)
}

// Resume is collective. If some rank has no room for its slots, all stay suspended and may try again.
func (t *Table) Resume(ctx context.Context) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := agree.Succeeded(ctx, t.Group, t.connect(ctx, t.suspended)); err != nil {
		t.forgetSlots()
		return errors.Join(err, t.freeSlots(ctx))
	}
	t.suspended = nil
	t.suspendedBytes.Store(0)
	return nil
}

// SuspendableBytes returns what Suspend would free, or has freed.
func (t *Table) SuspendableBytes() int {
	t.regions.mu.Lock()
	defer t.regions.mu.Unlock()
	bytes := 0
	for _, block := range t.regions.ownSlots {
		bytes += block.Bytes
	}
	if t.freesNetwork() && t.Proxy != nil {
		bytes += t.Proxy.SlotBytes()
	}
	return max(bytes, int(t.suspendedBytes.Load()))
}

// forgetSlots returns the needs that it marks as not connected.
func (t *Table) forgetSlots() (needs []Need) {
	t.columns.mu.Lock()
	defer t.columns.mu.Unlock()
	for need := range t.columns.connected {
		if !t.keepsSlots(need.Peer) {
			needs = append(needs, need)
			delete(t.columns.connected, need)
		}
	}
	return needs
}

// freeSlots frees memory only when no peer maps it. That waits for every kernel of a context, so no rank returns until
// all are done.
func (t *Table) freeSlots(ctx context.Context) error {
	t.regions.mu.Lock()
	maps.DeleteFunc(t.regions.made, func(key regionKey, _ func() (*region, error)) bool { return key.use.hasSlots() })
	mapped, own := t.regions.mappedSlots, t.regions.ownSlots
	t.regions.mappedSlots, t.regions.ownSlots = nil, nil
	t.regions.mu.Unlock()
	if t.freesNetwork() {
		ownSlots, mappedSlots, err := t.disconnect(ctx)
		if err != nil {
			return err
		}
		mapped, own = append(mapped, mappedSlots...), append(own, ownSlots...)
	}
	for _, blocks := range [...][]*mem.Block{mapped, own} {
		var failure error
		for _, block := range blocks {
			failure = errors.Join(failure, t.Heap.Release(block, true))
		}
		if err := agree.Succeeded(ctx, t.Group, failure); err != nil {
			return err
		}
	}
	return nil
}

// disconnect is collective, and takes the proxy's slots from the network. A connection that one end closes before the other
// has halted would count as broken.
func (t *Table) disconnect(ctx context.Context) (own, mapped []*mem.Block, err error) {
	if t.Proxy != nil {
		err = t.Proxy.Halt(ctx, t.channelOf(Transfers, t.Sizes.Transfers[algo.Network].Blocks))
	}
	if err = agree.Succeeded(ctx, t.Group, err); err != nil {
		return nil, nil, err
	}
	if t.Proxy != nil {
		own, mapped, err = t.Proxy.Disconnect(ctx)
	}
	return own, mapped, agree.Succeeded(ctx, t.Group, err)
}
