package gpu

import (
	"fmt"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
)

const (
	maxRanksPerDevice = 8
	defaultMaxBlocks  = 64
	// maxLinks bounds blocks times ranks, and so how thinly the scratch is spread.
	maxLinks     = 256
	minBlocks    = 8
	maxSlotBytes = 64 << 10
	// scratchBudget, the pinned memory and the host engine's share stay within 64 MiB.
	scratchBudget = 57 << 20
	programBytes  = 1 << 20
	// rowBytes is what a warp moves at once. The flagged protocols send whole rows.
	rowBytes = 512
)

// The two sets of links. Sends and receives have their own, so they need no order with collectives.
const (
	collectiveLinks = iota
	transferLinks
)

// geometry is how a rank's scratch is laid out. It is the same on all ranks.
type geometry struct {
	ranks, blocks, threads int
	slotBytes              int // of the simple protocol
}

func newGeometry(devices []driver.Info, maxBlocks int) (geometry, error) {
	ranks := len(devices)
	if ranks > kernels.MaxRanks {
		return geometry{}, fmt.Errorf("a GPU communicator has at most %d ranks, not %d", kernels.MaxRanks, ranks)
	}
	if maxBlocks == 0 {
		maxBlocks = defaultMaxBlocks
	}
	g := geometry{threads: devices[0].Threads, ranks: ranks, blocks: min(maxBlocks, max(minBlocks, maxLinks/ranks)), slotBytes: maxSlotBytes}
	sharers := map[driver.UUID]int{}
	for rank, device := range devices {
		if sharers[device.UUID]++; sharers[device.UUID] > maxRanksPerDevice {
			return geometry{}, fmt.Errorf("more than %d ranks share the GPU of rank %d; spread them over more GPUs",
				maxRanksPerDevice, rank)
		}
		g.threads = min(g.threads, device.Threads)
		// Blocks wait for their peers, so those of all ranks on a device must be resident together.
		g.blocks = min(g.blocks, max(1, device.Processors/sharers[device.UUID]))
	}
	for g.sections().end > scratchBudget {
		g.slotBytes /= 2
	}
	return g, nil
}

// slots returns where a protocol's slots start in a collective's mailbox, and the size of each.
func (g *geometry) slots(protocol plan.Protocol) (at, bytes int) {
	at = int(unsafe.Sizeof(kernels.Mailbox{}))
	switch protocol {
	case plan.LL:
		return at + plan.Depth*g.slotBytes, g.slotBytes / 4
	case plan.LL128:
		return at + plan.Depth*(g.slotBytes+g.slotBytes/4), g.slotBytes / 8
	default:
		return at, g.slotBytes
	}
}

func (g *geometry) transferSlots() (at, bytes int) {
	return int(unsafe.Sizeof(kernels.Mailbox{})), g.slotBytes / 4
}

// planScratch returns the place of a block's scratch chunks in its mailbox for itself. The fused
// all-reduce leaves its results in the two slots before.
func (g *geometry) planScratch() (at, bytes int) {
	at, slot := g.slots(plan.Simple)
	return at + 2*slot, 2 * slot
}

// rowData returns how much data a row carries.
func rowData(protocol plan.Protocol) int {
	switch protocol {
	case plan.LL:
		return rowBytes / 2
	case plan.LL128:
		return rowBytes / 8 * 7
	default:
		return rowBytes
	}
}

func (g *geometry) capacity(protocol plan.Protocol) int {
	_, bytes := g.slots(protocol)
	return bytes / rowBytes * rowData(protocol)
}

func (g *geometry) mailboxBytes(kind int) int {
	at, bytes := g.slots(plan.LL128)
	if kind == transferLinks {
		at, bytes = g.transferSlots()
	}
	return at + plan.Depth*bytes
}

// mailbox returns the offset of what a block receives from a peer.
func (g *geometry) mailbox(kind, block, peer int) int {
	return kind*g.blocks*g.ranks*g.mailboxBytes(collectiveLinks) + (block*g.ranks+peer)*g.mailboxBytes(kind)
}

func (g *geometry) mailboxesEnd() int { return g.mailbox(transferLinks, g.blocks, 0) }

// sections holds the offsets of what follows the mailboxes.
type sections struct {
	links, blocks                               [2]int // by kind of link
	troubled, layout, windows, programs, inline int
	end                                         int
}

func (g *geometry) sections() sections {
	s := sections{end: g.mailboxesEnd()}
	take := func(bytes uintptr) int {
		at := s.end
		s.end += call.RoundUp(int(bytes), 256)
		return at
	}
	for kind := range s.links {
		s.links[kind] = take(uintptr(g.blocks*g.ranks) * unsafe.Sizeof(kernels.Link{}))
		s.blocks[kind] = take(uintptr(g.blocks) * unsafe.Sizeof(kernels.BlockState{}))
	}
	s.troubled = take(8)
	s.layout = take(unsafe.Sizeof(kernels.LayoutArgs{}.Values))
	s.windows = take(uintptr(call.MaxWindows * g.ranks * 8))
	if g.ranks <= kernels.MaxInlineRanks {
		s.inline = take(uintptr(g.blocks * g.ranks * kernels.InlineSlots * kernels.InlineSlotBytes))
	}
	s.programs = take(programBytes)
	return s
}
