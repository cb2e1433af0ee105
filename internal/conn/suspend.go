package conn

import (
	"context"
	"errors"
	"maps"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/mem"
)

// Slots hold nothing between kernels, and kernels find them only through the columns. So they can be freed and made again
// elsewhere, and a graph that was captured before still replays. Flags and counts stay, and so do the slots across the
// network, which an adapter holds.

// Suspend is collective, and frees the slots inside the machine. No kernel may be launched until Resume has succeeded.
func (t *Table) Suspend(ctx context.Context) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	var failure error
	if t.Heap != nil {
		failure = t.Heap.AwaitKernels()
	}
	if err := agree.Succeeded(ctx, t.Group, failure); err != nil {
		return err
	}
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
	return max(bytes, int(t.suspendedBytes.Load()))
}

// forgetSlots returns the needs that it marks as not connected.
func (t *Table) forgetSlots() (needs []Need) {
	t.columns.mu.Lock()
	defer t.columns.mu.Unlock()
	for need := range t.columns.connected {
		if t.To(need.Peer) != algo.Network {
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
