package comm

import (
	"context"
	"slices"
	"unsafe"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/onesided"
)

// noSlot is the slot of a window that is not on a board.
const noSlot = -1

// openBoard is collective, on all ranks if any has no GPU.
func (r *Rank) openBoard(ctx context.Context) (err error) {
	s := &r.oneSided
	ranks := slices.DeleteFunc(r.hostRanks(), func(rank int) bool { return r.devices[rank] != nil })
	if s.shared == nil {
		if s.shared, err = r.shareMemory(ctx, onesided.BoardBytes(max(len(ranks), 1))); err != nil {
			return err
		}
	}
	var board *onesided.Board
	var proof onesided.Proof
	if r.GPU == nil {
		board = onesided.NewBoard(r.Group, r.config, ranks, s.shared)
		proof = board.Proof()
	}
	proofs, err := agree.Exchange(ctx, r.Group, proof, nil)
	if err != nil || board == nil {
		return err
	}
	s.writable = slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool {
		return mem.SameProcess(r.Group, rank) || !proofs[rank].Holds(r.Group.Peers()[rank].PID)
	})
	host := onesided.NewHost(board, r.Host.Transport.Interrupt)
	s.host.Store(host)
	r.Host.UseWindows(host)
	return nil
}

// hostPart tells the neighbours how to reach a rank's part of a window.
type hostPart struct {
	Slot    int
	Address uintptr
	// Allocation is the number of the call of Alloc whose shared memory holds the part, at Offset. It may be zero.
	Allocation, Offset int
}

func offsetIn(mapped []byte, address uintptr) (offset int, inside bool) {
	offset = int(address - uintptr(unsafe.Pointer(unsafe.SliceData(mapped))))
	return offset, offset >= 0 && offset < len(mapped)
}

// mapOnHosts is collective, on all ranks if any has no GPU. It finds the best way to each neighbour's part.
func (r *Rank) mapOnHosts(ctx context.Context, w *Window) (failure error) {
	host, mine := r.oneSided.host.Load(), hostPart{}
	if host != nil {
		if mine.Slot, failure = host.Open(w.Number); failure == nil {
			w.slot, mine.Address = mine.Slot, w.own.Pointer()
		}
	}
	allocations := map[int][]byte{}
	for _, allocated := range r.windows {
		allocations[allocated.number] = allocated.mapped
		if offset, inside := offsetIn(allocated.mapped, mine.Address); inside && !r.mixed {
			mine.Allocation, mine.Offset = allocated.number, offset
		}
	}
	parts, err := agree.Exchange(ctx, r.Group, mine, failure)
	if err != nil || host == nil {
		return err
	}
	w.Neighbours = make([]call.Neighbour, len(parts))
	for rank, part := range parts {
		_, near := host.PlaceOf(rank)
		switch w.Neighbours[rank].Slot = part.Slot; {
		case !near:
		case part.Allocation != 0:
			w.Bases[rank] = uintptr(unsafe.Pointer(&allocations[part.Allocation][part.Offset]))
		case mem.SameProcess(r.Group, rank):
			w.Bases[rank] = part.Address
		case slices.Contains(r.oneSided.writable, rank):
			w.Neighbours[rank].Address = part.Address
		}
	}
	return nil
}
