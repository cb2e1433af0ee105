package comm

import (
	"context"
	"errors"
	"os"
	"slices"
	"unsafe"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/memory"
)

// window is this rank's part of memory that peers reach directly.
type window struct {
	index      int
	registered bool
	mapped     []byte // the memory of the Host's ranks; nil on a GPU
}

// together runs a collective step of setting up, once all ranks have said that they are at the same
// one. It returns the number that each gave. A failure on one rank fails all, and changes nothing.
func (r *Rank) together(ctx context.Context, name string, number int, failure error, step func(context.Context, []int) error) error {
	type intent struct {
		Name   string
		Number int
	}
	defer r.Monitor.EnterStep(name, func() bool { return r.GPU == nil || r.GPU.Settled() })()
	return r.Monitor.Guard(ctx, func(ctx context.Context) error {
		all, err := agree.Exchange(ctx, r.Group, intent{name, number}, failure)
		if err != nil {
			return err
		}
		names, numbers := make([]string, len(all)), make([]int, len(all))
		for rank, theirs := range all {
			names[rank], numbers[rank] = theirs.Name, theirs.Number
		}
		if err := r.Monitor.BlameSteps(names); err != nil {
			return err
		}
		return step(ctx, numbers)
	})
}

// Alloc is collective, and returns zeros that peers reach directly: on the GPU if the rank has one.
func (r *Rank) Alloc(ctx context.Context, bytes int, failure error) (region call.Region, err error) {
	r.control.Lock()
	defer r.control.Unlock()
	region.Bytes = bytes
	err = r.together(ctx, "Alloc", bytes, failure, func(ctx context.Context, sizes []int) (err error) {
		if err := r.reclaim(ctx); err != nil {
			return err
		}
		var w window
		switch {
		case r.GPU != nil:
			region.Device, w.index, err = r.GPU.Alloc(ctx, bytes)
		case r.mixed:
			region.Host, w, err = r.allocAmongGPUs(ctx, bytes)
		default:
			region.Host, w, err = r.allocHost(ctx, sizes)
		}
		if err == nil {
			r.windows[region.Address()] = w
		}
		return err
	})
	return region, err
}

func (r *Rank) allocHost(ctx context.Context, sizes []int) (own unsafe.Pointer, w window, err error) {
	offsets, total := make([]int, len(sizes)), 0
	for _, rank := range r.hostRanks() {
		offsets[rank] = total
		total += call.RoundUp(max(sizes[rank], 1), os.Getpagesize())
	}
	if err := agree.Succeeded(ctx, r.Group, memory.CheckFits(total)); err != nil {
		return nil, w, err
	}
	if w.mapped, err = r.shareMemory(ctx, total); err != nil {
		return nil, w, err
	}
	shared := &call.Window{Bytes: sizes, Bases: make([]uintptr, len(sizes))}
	for _, rank := range r.hostRanks() {
		shared.Bases[rank] = uintptr(unsafe.Pointer(&w.mapped[offsets[rank]]))
	}
	w.index = r.Host.OpenWindow(shared)
	return unsafe.Pointer(&w.mapped[offsets[r.Group.Rank()]]), w, nil
}

// allocAmongGPUs returns private memory: with GPUs among the peers, no call takes the direct path.
func (r *Rank) allocAmongGPUs(ctx context.Context, bytes int) (own unsafe.Pointer, w window, err error) {
	mapped, failure := memory.MapPrivate(max(bytes, 1))
	if err := gpu.AttendWindow(ctx, r.Group, failure); err != nil {
		if failure == nil {
			_ = memory.Unmap(mapped)
		}
		return nil, w, err
	}
	unused := &call.Window{Bytes: make([]int, r.Group.Size()), Bases: make([]uintptr, r.Group.Size())}
	return unsafe.Pointer(&mapped[0]), window{index: r.Host.OpenWindow(unused), mapped: mapped}, nil
}

// Register is collective, and lets peers reach the caller's device memory directly.
func (r *Rank) Register(ctx context.Context, region call.Region, failure error) error {
	r.control.Lock()
	defer r.control.Unlock()
	if _, taken := r.windows[region.Address()]; taken && failure == nil {
		failure = fault.Invalidf("the buffer is already registered; Free it first")
	}
	return r.together(ctx, "Register", 0, failure, func(ctx context.Context, _ []int) error {
		if err := r.reclaim(ctx); err != nil {
			return err
		}
		index, err := r.GPU.Register(ctx, region.Device, region.Bytes)
		if err == nil {
			r.windows[region.Device] = window{index: index, registered: true}
		}
		return err
	})
}

// Unregister undoes Register on this rank alone. Peers keep the memory from being reused until the next Register,
// Alloc or Close.
func (r *Rank) Unregister(address uintptr) error {
	r.control.Lock()
	defer r.control.Unlock()
	w := r.windows[address]
	if !w.registered {
		return fault.Invalidf("the buffer is not one that Register took; pass that buffer, once")
	}
	delete(r.windows, address)
	r.unregistered = append(r.unregistered, w.index)
	r.GPU.LeaveWindow(w.index)
	return nil
}

// reclaim is collective. It closes the windows that all ranks have left, and checks that one more then fits.
func (r *Rank) reclaim(ctx context.Context) error {
	all, err := agree.Exchange(ctx, r.Group, r.unregistered, nil)
	if err != nil {
		return err
	}
	for _, index := range all[0] {
		if slices.ContainsFunc(all, func(left []int) bool { return !slices.Contains(left, index) }) {
			continue
		}
		if err := agree.Succeeded(ctx, r.Group, r.GPU.Drain(ctx)); err != nil {
			return err
		}
		r.unregistered = slices.DeleteFunc(r.unregistered, func(left int) bool { return left == index })
		if err := r.GPU.CloseWindow(ctx, index); err != nil {
			return err
		}
	}
	if len(r.windows)+len(r.unregistered) == call.MaxWindows {
		return fault.Invalidf("the communicator has %d allocated or registered buffers, its limit; free some, or "+
			"cut several from one with Sub", call.MaxWindows)
	}
	return nil
}

// Free is collective, and undoes Alloc or Register once the calls before it are complete.
func (r *Rank) Free(ctx context.Context, address uintptr) (failure error) {
	r.control.Lock()
	defer r.control.Unlock()
	w, found := r.windows[address]
	switch {
	case r.Monitor.Err() != nil:
	case !found:
		failure = fault.Invalidf("the buffer is not one that Alloc returned or Register took; pass that buffer, once")
	case r.GPU != nil:
		failure = r.GPU.Drain(ctx)
	default:
		failure = r.Host.Wait(ctx, nil)
	}
	return r.together(ctx, "Free", w.index, failure, func(ctx context.Context, indices []int) error {
		if other := slices.IndexFunc(indices, func(index int) bool { return index != indices[0] }); other >= 0 {
			return fault.Invalidf("ranks 0 and %d passed buffers from different calls; free them in the same order", other)
		}
		delete(r.windows, address)
		if r.GPU != nil {
			return r.GPU.CloseWindow(ctx, w.index)
		}
		r.Host.CloseWindow(w.index)
		if r.mixed {
			return errors.Join(gpu.AttendClosing(ctx, r.Group), memory.Unmap(w.mapped))
		}
		return memory.Unmap(w.mapped)
	})
}
