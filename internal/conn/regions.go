package conn

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/mem"
)

// A region is memory that a rank holds for its peers to use. Whichever comes first makes it: the rank's own call, or a
// peer's request. So a sender need not wait for the receiver's call, and a receiver needs nothing from the sender.
// A rank makes its regions before it launches a kernel on them, so it can answer without the driver, whose lock
// another thread may hold until that kernel ends.
const regionService = bootstrap.Service[Use, mem.Offer](2)

type regions struct {
	// mu is never held in a call to the driver, so a region that is being made holds up no other.
	mu   sync.Mutex
	made map[regionKey]func() (*region, error)
	// These are what Suspend releases.
	ownSlots, mappedSlots []*mem.Block
}

func (r *regions) list(blocks *[]*mem.Block, use Use, block *mem.Block) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if use.hasSlots() {
		*blocks = append(*blocks, block)
	}
}

// regionKey has the rank's own number for a region that is not for one sender.
type regionKey struct {
	use    Use
	sender int
}

type region struct {
	*mem.Block
	offer mem.Offer
	// unshared is why peers cannot have it.
	unshared error
}

func (t *Table) serveRegions() {
	t.regions.made = map[regionKey]func() (*region, error){}
	regionService.Serve(t.Group, func(_ context.Context, sender int, use Use, _ []*os.File) (mem.Offer, []*os.File, error) {
		r, err := t.ownRegion(use, sender)
		if err != nil {
			return mem.Offer{}, nil, err
		}
		return r.offer, r.offer.Handle.Files, r.unshared
	})
}

// blockBytes returns the length of each block's share of a region.
func (t *Table) blockBytes(use Use, peer int) int {
	switch s := &t.Sizes; use {
	case Collectives:
		return s.pathBytes()
	case Transfers:
		return Queue{1, s.Transfers[t.To(peer)].SlotBytes}.bytes()
	case Results:
		return kernels.ResultSlots * s.SlotBytes
	default:
		return s.ScratchBytes
	}
}

// blocksTo returns how many blocks have a share of a region.
func (t *Table) blocksTo(use Use, peer int) int {
	if use == Transfers {
		return t.Sizes.Transfers[t.To(peer)].Blocks
	}
	return t.Sizes.WideBlocks
}

// describeRegion returns its length, and the peers that use it.
func (t *Table) describeRegion(key regionKey) (bytes int, users []int) {
	switch key.use {
	case deviceFlags:
		return len(t.machine) * t.flags.stride, t.Transports.Peers(t.rank, algo.Fabric, algo.PCIe)
	case hostFlags:
		return len(t.machine) * t.flags.stride, t.Transports.Peers(t.rank, algo.SharedHost)
	case Results:
		users = t.Transports.Peers(t.rank, algo.Fabric, algo.SharedHost)
	case Collectives:
		users = []int{key.sender}
	case Transfers:
		return t.Sizes.transferBytes(t.To(key.sender)), []int{key.sender}
	}
	return t.blocksTo(key.use, key.sender) * t.blockBytes(key.use, key.sender), users
}

func (t *Table) ownRegion(use Use, sender int) (*region, error) {
	key := regionKey{use, t.rank}
	if use == Collectives || use == Transfers {
		key.sender = sender
	}
	t.regions.mu.Lock()
	made := t.regions.made[key]
	if made == nil {
		kind := mem.Scratch
		bytes, users := t.describeRegion(key)
		if use != deviceFlags && slices.ContainsFunc(users, func(peer int) bool { return t.To(peer) == algo.SharedHost }) {
			kind = mem.SharedHost
		}
		made = sync.OnceValues(func() (*region, error) { return t.newRegion(use, kind, bytes, users) })
		t.regions.made[key] = made
	}
	t.regions.mu.Unlock()
	return made()
}

func (t *Table) newRegion(use Use, kind mem.Kind, bytes int, users []int) (*region, error) {
	block, err := t.Heap.Alloc(kind, bytes)
	if err != nil {
		return nil, fmt.Errorf("rank %d cannot allocate %d bytes for a queue: %w", t.rank, bytes, err)
	}
	t.regions.list(&t.regions.ownSlots, use, block)
	r := &region{Block: block}
	r.offer, r.unshared = block.Offer(slices.ContainsFunc(users, func(peer int) bool { return !mem.SameProcess(t.Group, peer) }))
	return r, nil
}

// mapRegion returns where this rank's kernels find the region that a peer holds for it.
func (t *Table) mapRegion(ctx context.Context, use Use, peer int) (driver.Ptr, error) {
	offer, files, err := regionService.Call(ctx, t.Group, peer, use, nil)
	if err != nil {
		return 0, err
	}
	offer.Handle.Files = files
	defer offer.Handle.Close()
	sameProcess := mem.SameProcess(t.Group, peer)
	if sameProcess && use == deviceFlags {
		if err := t.Heap.EnablePeer(t.Devices[peer].UUID); err != nil {
			return 0, err
		}
	}
	block, err := t.Heap.Map(offer, sameProcess)
	if err != nil {
		return 0, fmt.Errorf("cannot map the memory of rank %d: %w", peer, err)
	}
	t.regions.list(&t.regions.mappedSlots, use, block)
	return block.Address, nil
}
