package gpu

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/msccl"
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
	// packBytes is what a thread moves at once.
	packBytes = 16
	// shaderEngineRound is a multiple of the number of shader engines in a chiplet, or in all eight.
	shaderEngineRound = 32
)

// The two sets of links. Sends and receives have their own, so they need no order with collectives.
const (
	collectiveLinks = iota
	transferLinks
)

// geometry is how a rank's scratch is laid out. It is the same on all ranks that reach each other's.
type geometry struct {
	vendor                 driver.Vendor
	ranks, blocks, threads int
	// With politeBlocks, all ranks of a device but one can wait and still leave half of it to the last. That rank's
	// matrix products may run as clusters, which start only on eight free multiprocessors in one part of the chip.
	politeBlocks int
	slotBytes    int // of the simple protocol
	// near lists the ranks whose memory this rank's kernels reach, itself included.
	near []int
	// portable says that the others are reached through the proxy. Messages are then those of the host
	// engine: one block to a channel, the simple protocol, and no fused kernel.
	portable bool
}

func newGeometry(options *Options) geometry {
	ranks, own := len(options.Devices), options.Device.Info()
	g := geometry{vendor: own.Vendor, ranks: ranks, slotBytes: maxSlotBytes, threads: own.Threads, portable: options.Network != nil}
	var nearDevices []*driver.Info
	for rank, device := range options.Devices {
		if options.Islands[rank] == options.Islands[options.Group.Rank()] {
			g.near, g.threads, nearDevices = append(g.near, rank), min(g.threads, device.Threads), append(nearDevices, device)
		}
	}
	g.blocks, g.politeBlocks = blocksFor(nearDevices, options.MaxBlocks)
	if g.portable {
		g.blocks, g.slotBytes = host.Workers, options.PieceBytes
	}
	for !g.portable && g.sections().end > scratchBudget {
		g.slotBytes /= 2
	}
	return g
}

// blocksFor returns the most blocks of a call among ranks with these devices, and how many of them are polite.
func blocksFor(devices []*driver.Info, setting int) (blocks, polite int) {
	blocks = min(cmp.Or(setting, defaultMaxBlocks), max(minBlocks, maxLinks/len(devices)))
	polite = blocks
	sharers := map[driver.UUID]int{}
	for _, device := range devices {
		others := sharers[device.UUID]
		sharers[device.UUID]++
		// Blocks wait for their peers, so those of all ranks on a device must be resident together.
		blocks = min(blocks, max(1, usableProcessors(device)/(others+1)))
		if polite = min(polite, blocks); others > 0 && device.Vendor == driver.NVIDIA {
			polite = min(polite, max(1, device.Processors/2/others))
		}
	}
	if setting == 0 {
		return polite, polite
	}
	return blocks, polite
}

// usableProcessors returns how many multiprocessors are sure to get blocks. AMD deals blocks to its shader
// engines in turn, however many compute units each has: 9 or 10 of the 38 in a CPX partition.
func usableProcessors(device *driver.Info) int {
	if device.Vendor == driver.AMD && device.Processors > shaderEngineRound {
		return device.Processors / shaderEngineRound * shaderEngineRound
	}
	return device.Processors
}

// PortablePieceBytes returns the largest pieces with which a rank stays within its budget, even if all
// its peers are far.
func PortablePieceBytes(ranks int) int {
	g := geometry{ranks: ranks, blocks: host.Workers, slotBytes: maxSlotBytes, near: []int{0}, portable: true}
	for g.sections().end+2*g.proxiedBytes()+g.networkBytes() > scratchBudget {
		g.slotBytes /= 2
	}
	return g.slotBytes
}

// CheckDevices returns an error if ranks with these devices, nil for none, cannot form a communicator.
func CheckDevices(devices []*driver.Info) error {
	if len(devices) > kernels.MaxRanks {
		return fault.Invalidf("a communicator with GPUs has at most %d ranks, not %d; make several", kernels.MaxRanks, len(devices))
	}
	sharers := map[driver.UUID]int{}
	for rank, device := range devices {
		if device == nil {
			continue
		}
		if sharers[device.UUID]++; sharers[device.UUID] > maxRanksPerDevice {
			return fault.Invalidf("more than %d ranks share the GPU of rank %d; spread them over more GPUs", maxRanksPerDevice, rank)
		}
	}
	return nil
}

// blocksOf returns how many blocks have links of a kind.
func (g *geometry) blocksOf(kind int) int {
	if g.portable && kind == transferLinks {
		return 1
	}
	return g.blocks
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
	if g.portable {
		return g.slots(plan.Simple)
	}
	return int(unsafe.Sizeof(kernels.Mailbox{})), g.slotBytes / 4
}

// planScratch returns the place of a block's scratch chunks in its mailbox for itself. The fused
// all-reduce leaves its results in the two slots before.
func (g *geometry) planScratch() (at, bytes int) {
	if g.portable {
		return 0, msccl.MaxChannelScratch * host.ScratchSliceBytes // in a section of its own
	}
	at, slot := g.slots(plan.Simple)
	return at + 2*slot, 2 * slot
}

// rowBytes returns what a warp moves at once. The flagged protocols send whole rows.
func (g *geometry) rowBytes() int { return g.vendor.Lanes() * packBytes }

// rowData returns how much data a row carries.
func (g *geometry) rowData(protocol plan.Protocol) int {
	switch protocol {
	case plan.LL:
		return g.rowBytes() / 2
	case plan.LL128:
		line := g.vendor.LineBytes()
		return g.rowBytes() / line * (line - packBytes)
	default:
		return g.rowBytes()
	}
}

func (g *geometry) capacity(protocol plan.Protocol) int {
	_, bytes := g.slots(protocol)
	return bytes / g.rowBytes() * g.rowData(protocol)
}

func (g *geometry) mailboxBytes(kind int) int {
	at, bytes := g.slots(plan.LL128)
	if kind == transferLinks || g.portable {
		at, bytes = g.transferSlots()
	}
	return at + plan.Depth*bytes
}

// mailbox returns the offset of what a block receives from a near peer.
func (g *geometry) mailbox(kind, block, peer int) int {
	peers := len(g.near)
	return kind*g.blocks*peers*g.mailboxBytes(collectiveLinks) + (block*peers+slices.Index(g.near, peer))*g.mailboxBytes(kind)
}

func (g *geometry) mailboxesEnd() int {
	return g.mailbox(transferLinks, g.blocksOf(transferLinks), g.near[0])
}

func (g *geometry) farLinks() int { return (g.ranks - len(g.near)) * host.Channels }

// proxiedBytes returns the size of the two mailboxes of every link with a far peer.
func (g *geometry) proxiedBytes() int { return g.farLinks() * 2 * g.mailboxBytes(collectiveLinks) }

func (g *geometry) networkBytes() int { return g.farLinks() * net.LinkBytes(g.slotBytes) }

// sections holds the offsets of what follows the mailboxes.
type sections struct {
	links, blocks                                                           [2]int // by kind of link
	troubled, layout, windows, grants, drawn, programs, inline, planScratch int
	end                                                                     int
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
	s.windows = take(uintptr((call.MaxWindows + kernels.MaxLoans) * g.ranks * 8))
	s.grants = take(kernels.MaxLoans * 8)
	s.drawn = take(4)
	if _, bytes := g.planScratch(); g.portable {
		s.planScratch = take(uintptr(g.blocks * bytes))
	} else if g.ranks <= kernels.MaxInlineRanks {
		s.inline = take(uintptr(g.blocks * g.ranks * kernels.InlineSlots * kernels.InlineSlotBytes))
	}
	s.programs = take(programBytes)
	return s
}
