package conn

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/topo"
)

const (
	maxRanksPerDevice = 8
	// PackBytes is what a thread moves at once.
	PackBytes = 16
	// MaxSlotBytes is the slot of a collective, unless the budget needs it smaller.
	MaxSlotBytes = 64 << 10
	minSlotBytes = 8 << 10

	// With the inline slots and the tables, a rank that has used every queue stays within 160 MiB.
	collectiveBudget = 94 << 20
	transferBudget   = 56 << 20

	// maxPaths bounds blocks times the ranks of a domain, and maxInlinePaths the same for the inline kernels.
	maxPaths, maxInlinePaths = 1024, 256
	minBlocks                = 8
	// maxRelays bounds the proxy's paths for a plan that joins every pair, and twice that for one that joins every host.
	maxRelays = 64
	// An all-reduce's two trees and its ring keep up to five and a half queues across the network for each block. With
	// maxNetworkBlocks those take 176 MiB, and the blocks move more than an adapter of 800 Gb/s.
	maxNetworkBlocks = 64
	// tileRows is how many rows a warp copies at once.
	tileRows = 8
	// shaderEngineRound is a multiple of the number of shader engines in a chiplet, or in all eight.
	shaderEngineRound = 32
)

// Link is planning figures for one transport: the rates to one peer and to all together in GB/s, and a flag's round
// trip in microseconds.
type Link struct{ PairGBps, EgressGBps, RoundTrip float64 }

var (
	sameGPU = Link{1500, 1500, 1}
	// overPCIe is a link of the fourth generation. It stands for one network adapter too.
	overPCIe = Link{25, 25, 4}
)

// fabricOf describes the NVLink or xGMI of a GPU with so many others on it.
func fabricOf(device *driver.Info, others int) Link {
	arch, _, _ := strings.Cut(device.Target, ":")
	if device.Vendor == driver.AMD {
		pair := topo.GPU{Arch: arch}.LinkGBps(topo.XGMI)
		return Link{pair, pair * float64(min(max(others, 2), 7)), algo.XGMIRoundTrip}
	}
	links := 12.0
	if capability, _ := strconv.Atoi(strings.TrimPrefix(arch, "sm_")); capability >= 90 {
		links = 18
	}
	rate := links * topo.GPU{Arch: arch}.LinkGBps(topo.NVLink)
	return Link{rate, rate, 4}
}

// blocksFor returns how many blocks fill a link. The rates of one block give about the counts of NCCL and RCCL.
func blocksFor(link Link, vendor driver.Vendor) int {
	blockGBps := [...]float64{driver.NVIDIA: 11.6, driver.AMD: algo.RCCLBlockGBps}[vendor]
	return call.RoundUp(int(math.Ceil(link.EgressGBps/blockGBps-0.01)), minBlocks)
}

// Queue is the size of one peer's queue for sends and receives.
type Queue struct{ Blocks, SlotBytes int }

// HostPeers is how the host engine cuts messages, which kernels must follow when some ranks have no GPU.
type HostPeers struct {
	// Blocks run channels side by side. A message has SlotBytes at most, or ScratchSliceBytes under a plan with scratch.
	Blocks, SlotBytes, ScratchSliceBytes int
	// ScratchBytes is what one block needs for that.
	ScratchBytes int
}

// Sizes is the block counts and queue sizes of a communicator. They are the same on every rank.
type Sizes struct {
	Ranks, Threads int
	// Hosts counts the domains that the network joins. HostRanks is the size of each where the two-shot kernel can run
	// across them, and otherwise zero.
	Hosts, HostRanks int
	// Vendor is the one with the widest warps.
	Vendor driver.Vendor
	// Slowest is the slowest link that does not cross the network.
	Slowest Link
	// ThroughHost says that some pair has its queues in shared host memory, and OnFabric that a fabric joins every pair.
	ThroughHost, OnFabric bool

	// Blocks is the most that a collective has. With BlockLimit, all ranks of a device but one can wait and still leave
	// half of it to the last. That rank's matrix products may run as clusters, which start only on eight free
	// multiprocessors in one part of the chip.
	Blocks, BlockLimit int
	// WideBlocks is for a collective that starts only when all its ranks have come, so that none of them needs room for a
	// product. The tables and queues have that many.
	WideBlocks int
	// Sharers is the most ranks that one GPU has.
	Sharers int
	// InlineBlocks is zero where the inline kernels cannot run. AllPairsBlocks is for plans that join every pair.
	InlineBlocks, AllPairsBlocks int
	// InlineSlotBytes is the length of each inline slot that a rank has for a peer.
	InlineSlotBytes int
	// SlotBytes is the length of a slot of the simple protocol, and ScratchBytes what a block has for a plan's scratch.
	SlotBytes, ScratchBytes int
	// MinSliceBytes is the least that is worth a block of its own, where that takes a message across the network.
	MinSliceBytes int
	// NetworkSlotBytes is that of any path across the network, and no less than SlotBytes.
	NetworkSlotBytes int

	Transfers [algo.NumTransports]Queue
	// FlaggedSlotBytes is zero, or the size of the slots for short sends that follow those of a queue on a fabric.
	FlaggedSlotBytes int
	// TransferBlocks is the most that sends and receives have.
	TransferBlocks int
	// HostPeers is nil if every rank has a GPU.
	HostPeers *HostPeers
}

// CheckDevices returns an error if ranks with these devices, nil for none, cannot form a communicator.
func CheckDevices(devices []*driver.Info) error {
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

// NewSizes works out the sizes from each rank's device, which is nil for none. maxBlocks is the user's setting, or zero.
func NewSizes(devices []*driver.Info, transports Transports, maxBlocks int, hostPeers *HostPeers) Sizes {
	s := Sizes{Ranks: len(devices), Threads: math.MaxInt, Slowest: sameGPU, SlotBytes: MaxSlotBytes, HostPeers: hostPeers}
	used := transports.Used()
	s.ThroughHost, s.OnFabric = used[algo.SharedHost], used == [algo.NumTransports]bool{algo.Fabric: true}
	s.Hosts = max(1, algo.SpreadOf(transports.Domains()).Sets)
	// The busiest rank has so many peers in memory, and so many across the network.
	var inMemory, onNetwork int
	// These fill the fastest link, and a fabric between separate GPUs.
	wanted, fabricBlocks := minBlocks, minBlocks
	for rank, device := range devices {
		if device == nil {
			continue
		}
		if s.Threads = min(s.Threads, device.Threads); device.Vendor.Lanes() > s.Vendor.Lanes() {
			s.Vendor = device.Vendor
		}
		far, near := transports.distant(rank), transports.Peers(rank, algo.Fabric)
		inMemory, onNetwork = max(inMemory, s.Ranks-1-far), max(onNetwork, far)
		fabric := fabricOf(device, len(near))
		fabricBlocks = max(fabricBlocks, blocksFor(fabric, device.Vendor))
		switch {
		case slices.ContainsFunc(near, func(peer int) bool { return devices[peer].UUID != device.UUID }):
			wanted = max(wanted, blocksFor(fabric, device.Vendor))
			s.slowedBy(fabric)
		case len(near) > 0 || s.Ranks == 1:
			wanted = max(wanted, maxPaths/16) // the link is the GPU's own memory
		}
		if len(near)+far < s.Ranks-1 {
			s.slowedBy(overPCIe)
		}
	}
	if onNetwork > 0 {
		wanted = min(wanted, maxNetworkBlocks)
	}
	s.countBlocks(devices, min(cmp.Or(maxBlocks, wanted), maxPaths/(inMemory+1)), maxBlocks != 0)
	if hostPeers != nil {
		s.Blocks, s.SlotBytes, s.NetworkSlotBytes = hostPeers.Blocks, hostPeers.SlotBytes, hostPeers.SlotBytes
	} else {
		s.HostRanks = transports.hostRanks()
	}
	if !s.OnFabric || hostPeers != nil {
		s.WideBlocks = s.Blocks
	}
	s.AllPairsBlocks = min(s.Blocks, max(minBlocks/2, maxRelays/max(1, onNetwork)))
	if onNetwork == 0 {
		s.AllPairsBlocks = s.Blocks
	}
	if onNetwork == 0 && s.Ranks <= kernels.MaxInlineRanks {
		s.InlineBlocks = min(s.Blocks, maxInlinePaths/s.Ranks)
		s.InlineSlotBytes = s.InlineBlocks * s.Threads * PackBytes
		if used := transports.Used(); used[algo.Fabric] && !used[algo.PCIe] && !s.ThroughHost { // there a thread may take many packs
			s.InlineSlotBytes = maxInlinePaths / s.Ranks * s.Threads * PackBytes
		}
	}
	s.fitNetwork(inMemory, onNetwork)
	s.sizeSlots(inMemory)
	s.sizeTransfers(inMemory, fabricBlocks)
	return s
}

func (s *Sizes) slowedBy(link Link) {
	if link.PairGBps < s.Slowest.PairGBps {
		s.Slowest = link
	}
}

func (s *Sizes) countBlocks(devices []*driver.Info, blocks int, explicit bool) {
	limit, sharers := blocks, map[driver.UUID]int{}
	for _, device := range devices {
		if device == nil {
			continue
		}
		others := sharers[device.UUID]
		sharers[device.UUID]++
		s.Sharers = max(s.Sharers, others+1)
		// Blocks wait for their peers, so those of all ranks on a device must be resident together.
		blocks = min(blocks, max(1, usableProcessors(device)/(others+1)))
		if limit = min(limit, blocks); others > 0 && device.Vendor == driver.NVIDIA {
			limit = min(limit, max(1, device.Processors/2/others))
		}
	}
	if s.Blocks, s.BlockLimit, s.WideBlocks = limit, limit, blocks; explicit {
		s.Blocks = blocks
	}
}

// usableProcessors returns how many multiprocessors are sure to get blocks. AMD deals blocks to its shader
// engines in turn, however many compute units each has: 9 or 10 of the 38 in a CPX partition.
func usableProcessors(device *driver.Info) int {
	if device.Vendor == driver.AMD && device.Processors > shaderEngineRound {
		return device.Processors / shaderEngineRound * shaderEngineRound
	}
	return device.Processors
}

func (s *Sizes) sizeSlots(peers int) {
	if s.HostPeers != nil {
		s.ScratchBytes = s.HostPeers.ScratchBytes
		return
	}
	for s.ScratchBytes = 2 * s.SlotBytes; s.collectiveBytes(peers) > collectiveBudget && s.SlotBytes > minSlotBytes; {
		s.SlotBytes, s.ScratchBytes = s.SlotBytes/2, s.SlotBytes
	}
}

// sizeTransfers gives sends half of a collective's blocks, since they add nothing up. A slot holds two tiles for each
// warp that copies.
func (s *Sizes) sizeTransfers(peers, fabricBlocks int) {
	warps := max(1, s.Threads/s.Vendor.Lanes()-1)
	onFabric := Queue{min(s.Blocks, fabricBlocks/2), 2 * warps * tileRows * s.RowBytes()}
	for peers*onFabric.bytes() > transferBudget && onFabric.SlotBytes > minSlotBytes {
		onFabric.SlotBytes = call.RoundUp(onFabric.SlotBytes/2, s.RowBytes())
	}
	onPCIe := Queue{min(s.Blocks, minBlocks/2), onFabric.SlotBytes}
	s.Transfers = [...]Queue{algo.Fabric: onFabric, algo.PCIe: onPCIe, algo.SharedHost: onPCIe, algo.Network: {onPCIe.Blocks, s.NetworkSlotBytes}}
	if s.HostPeers != nil {
		s.Transfers[algo.Network].Blocks = 1
	}
	s.TransferBlocks = onFabric.Blocks
	if peers < kernels.MaxInlineRanks {
		s.FlaggedSlotBytes = onFabric.SlotBytes
	}
}

// FlaggedSlotsAt returns how far those slots lie from the first block's others.
func (s *Sizes) FlaggedSlotsAt() int { return s.Transfers[algo.Fabric].bytes() }

// transferBytes returns the length of all the slots for one peer's sends.
func (s *Sizes) transferBytes(transport algo.Transport) int {
	if transport == algo.Fabric {
		return s.FlaggedSlotsAt() + plan.Depth*s.FlaggedSlotBytes
	}
	return s.Transfers[transport].bytes()
}

func (q Queue) bytes() int { return q.Blocks * plan.Depth * q.SlotBytes }

// RowBytes returns what a warp moves at once. The flagged protocols send whole rows.
func (s *Sizes) RowBytes() int { return s.Vendor.Lanes() * PackBytes }

// Slots returns where a protocol's slots start among those of one path, and the size of each.
func (s *Sizes) Slots(protocol plan.Protocol) (at, bytes int) {
	switch protocol {
	case plan.LL:
		return plan.Depth * s.SlotBytes, s.SlotBytes / 4
	case plan.LL128:
		return plan.Depth * (s.SlotBytes + s.SlotBytes/4), s.SlotBytes / 8
	default:
		return 0, s.SlotBytes
	}
}

// BlocksFor returns how many blocks a plan may have in which each talks to so many ranks across the network.
func (s *Sizes) BlocksFor(distantPeers int) int {
	return min(s.Blocks, max(minBlocks/2, 2*maxRelays/max(1, distantPeers)))
}

// pathBytes returns the slots of all protocols for one block and peer. Across hosts only the simple one runs.
func (s *Sizes) pathBytes() int {
	if s.Hosts > 1 {
		return plan.Depth * s.SlotBytes
	}
	at, bytes := s.Slots(plan.LL128)
	return at + plan.Depth*bytes
}

func (s *Sizes) collectiveBytes(peers int) int {
	return s.WideBlocks * (peers*s.pathBytes() + kernels.ResultSlots*s.SlotBytes + s.ScratchBytes)
}
