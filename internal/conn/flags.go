package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/memory"
)

const fifoBytes = int(unsafe.Sizeof(kernels.Fifo{}))

// flags locates what a receiver holds for each rank of its machine from the start: the Fifos of transfers, those of collectives,
// and the inline slots. The Fifos count down from the inline slots, so the first block's is just before them.
type flags struct {
	blocks, inlineAt, stride int
	// in and out are the inline slots that each peer writes here, and that this rank writes there, by seat.
	in, out []driver.Ptr
}

func newFlags(s *Sizes, seats int) flags {
	f := flags{blocks: s.WideBlocks, inlineAt: (s.WideBlocks + s.TransferBlocks) * fifoBytes}
	inlineBytes := kernels.InlineSlots * s.InlineSlotBytes
	if s.InlineBlocks > 0 {
		inlineBytes += s.Blocks * (kernels.InlineSignatureBytes + kernels.InlineNoteBytes)
	}
	f.stride = f.inlineAt + call.RoundUp(inlineBytes, fifoBytes)
	f.in, f.out = make([]driver.Ptr, seats), make([]driver.Ptr, seats)
	return f
}

// sizesFor is NewSizes, limited to the number of blocks for which flags have been laid out. Otherwise moving a pair to the
// network would leave fewer peers in memory, and so allow more blocks.
func (f *flags) sizesFor(devices []*driver.Info, transports Transports, maxBlocks int, hostPeers *HostPeers) Sizes {
	s := NewSizes(devices, transports, maxBlocks, hostPeers)
	if f.blocks != 0 && s.WideBlocks > f.blocks {
		return NewSizes(devices, transports, f.blocks, hostPeers)
	}
	return s
}

func (f *flags) of(seat int, region driver.Ptr) driver.Ptr {
	return region + uintptr(seat*f.stride+f.inlineAt)
}

func (f *flags) fifos(use Use, block, seat int) (in, out driver.Ptr) {
	back := uintptr((block + 1) * fifoBytes)
	if use == Transfers {
		back += uintptr(f.blocks * fifoBytes)
	}
	return f.in[seat] - back, f.out[seat] - back
}

// Inline returns where this rank writes a peer's inline slots, and where it reads those from the peer.
func (t *Table) Inline(seat int) (to, from driver.Ptr) { return t.flags.out[seat], t.flags.in[seat] }

// mapFlags points the flags for some peers at one kind of memory, and returns the failure for each.
func (t *Table) mapFlags(ctx context.Context, peers []int, use Use) []error {
	errs := make([]error, len(peers))
	var mapping sync.WaitGroup
	for i, peer := range peers {
		mapping.Go(func() {
			own, err := t.ownRegion(use, t.rank)
			theirs, unmapped := t.mapRegion(ctx, use, peer)
			if errs[i] = errors.Join(err, unmapped); errs[i] == nil {
				seat := t.seatOf(peer)
				t.flags.in[seat], t.flags.out[seat] = t.flags.of(seat, own.Address), t.flags.of(t.Seat, theirs)
			}
		})
	}
	mapping.Wait()
	return errs
}

// provePeerMemory is collective. Drivers report peer access that the machine does not give, as behind an IOMMU or
// in a virtual machine. So each rank writes to its peers' memory and reads that back, and then looks for what they
// wrote to its own. A pair that fails any of this gets the next best transport.
func (t *Table) provePeerMemory(ctx context.Context) error {
	p := probe{Table: t, failures: make([]error, len(t.machine))}
	var failure error
	if t.Heap != nil {
		failure = p.write(ctx)
	}
	if err := agree.Succeeded(ctx, t.Group, failure); err != nil {
		return err
	}
	if t.Heap != nil {
		failure = p.run(t.flags.in, 0, "what it wrote to this rank's memory did not arrive")
	}
	row := slices.Clone(t.Transports.rows[t.rank])
	var demoted []int
	for seat, why := range p.failures {
		if peer := t.machine[seat]; why != nil {
			row[seat], demoted = t.withoutPeerMemory(peer), append(demoted, peer)
		}
	}
	if len(demoted) > 0 && failure == nil {
		t.Config.Logger().Warn(fmt.Sprintf("the GPU of rank %d should reach the memory of ranks %v but does not, so they use a slower "+
			"transport. For rank %d, %v. Check the IOMMU and ACS with shoal doctor, or set NCCL_P2P_DISABLE=1",
			t.rank, demoted, demoted[0], p.failures[t.seatOf(demoted[0])]), "subsystem", "INIT,P2P")
	}
	reported := t.Transports.rows
	if err := t.settle(ctx, row, failure); err != nil || slices.EqualFunc(reported, t.Transports.rows, slices.Equal) {
		return err
	}
	// A rank that was asked for a region before it had settled would make it for the old transport.
	return agree.Succeeded(ctx, t.Group, nil)
}

type probe struct {
	*Table
	peers    []int
	seen     *mem.Block
	failures []error // by seat
}

// probeToken is what a rank writes.
func probeToken(rank int) uint64 { return 0x5ca1ab1e00000000 + uint64(rank) }

func (p *probe) write(ctx context.Context) error {
	own, err := p.ownRegion(deviceFlags, p.rank)
	if err != nil {
		return err
	}
	for seat := range p.machine {
		p.flags.in[seat] = p.flags.of(seat, own.Address)
	}
	p.flags.out[p.Seat], p.peers = p.flags.in[p.Seat], p.Transports.Peers(p.rank, algo.Fabric, algo.PCIe)
	for i, err := range p.mapFlags(ctx, p.peers, deviceFlags) {
		p.failures[p.seatOf(p.peers[i])] = err
	}
	if p.seen, err = p.Heap.Alloc(mem.Scratch, 8*len(p.machine)); err != nil {
		return err
	}
	return p.run(p.flags.out, probeToken(p.rank), "a write to its memory could not be read back")
}

// run writes the token, unless it is zero, to the first Fifo of each peer that has not failed, and checks what is there.
func (p *probe) run(inline []driver.Ptr, token uint64, problem string) error {
	// A peer in the same context has no mapping to prove, and the launch could be queued behind its kernels.
	p.peers = slices.DeleteFunc(p.peers, func(peer int) bool {
		return p.failures[p.seatOf(peer)] != nil || p.Devices[peer].UUID == p.Devices[p.rank].UUID && mem.SameProcess(p.Group, peer)
	})
	if len(p.peers) == 0 {
		return nil
	}
	args, seen := &kernels.ProbeArgs{Seen: p.seen.Address, Token: token}, make([]uint64, len(p.machine))
	for _, peer := range p.peers {
		args.Fifos[p.seatOf(peer)] = inline[p.seatOf(peer)] - uintptr(fifoBytes)
	}
	if err := p.Heap.Device.Launch(p.Probe, 1, p.Sizes.Threads, kernels.Argument(args), p.Heap.Stream); err != nil {
		return err
	}
	if err := p.Heap.Device.Download(memory.Bytes(seen), p.seen.Address, p.Heap.Stream); err != nil {
		return err
	}
	for _, peer := range p.peers {
		if seat := p.seatOf(peer); seen[seat] != cmp.Or(token, probeToken(peer)) {
			p.failures[seat] = errors.New(problem)
		}
	}
	return nil
}
