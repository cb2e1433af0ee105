package comm

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/memory"
)

// window is this rank's part of memory that peers reach directly.
type window struct {
	// number counts the communicator's windows, so that it is the same on all ranks.
	number int
	// allocated is the length of what Alloc made.
	allocated int
	// On a GPU there is a registration, and a block if Alloc made the memory.
	registration *mem.Registration
	block        *mem.Block
	// On the host, mapped is the memory of the Host's ranks, and index the engine's name for it.
	mapped []byte
	index  int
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
		var w window
		switch {
		case r.GPU != nil:
			region.Device, w, err = r.allocOnGPU(ctx, bytes)
		case r.mixed:
			region.Host, w, err = r.allocAmongGPUs(ctx, bytes)
		default:
			region.Host, w, err = r.allocHost(ctx, sizes)
		}
		if w.allocated = bytes; err == nil {
			r.addWindow(region.Address(), w)
		}
		return err
	})
	return region, err
}

func (r *Rank) addWindow(address uintptr, w window) {
	r.windowsMade++
	w.number = r.windowsMade
	r.windows[address] = w
}

func (r *Rank) allocOnGPU(ctx context.Context, bytes int) (address uintptr, w window, err error) {
	if w.block, err = r.heap.Alloc(mem.Window, bytes); err != nil {
		return 0, w, agree.Succeeded(ctx, r.Group, err)
	}
	if w.registration, err = r.registerTogether(ctx, w.block.Address, bytes, false); err != nil {
		return 0, w, errors.Join(err, r.heap.Release(w.block, false))
	}
	return w.block.Address, w, nil
}

// registerTogether returns when every rank's registration has taken effect.
func (r *Rank) registerTogether(ctx context.Context, address uintptr, bytes int, ofWindow bool) (registration *mem.Registration, failure error) {
	if ofWindow {
		registration, failure = r.registry.RegisterCompanion(address, bytes, r.GPU.AwaitEvent)
	} else {
		registration, failure = r.registry.Register(address, bytes)
	}
	if failure == nil {
		r.awaitOffer(ctx, registration)
	}
	err := agree.Succeeded(ctx, r.Group, failure)
	if err != nil && failure == nil {
		_ = r.deregister(ctx, registration) // the first error is the one that matters
	}
	return registration, err
}

// awaitOffer may give up: a peer that is too slow to answer is also missing from the exchange that follows, which names it.
func (r *Rank) awaitOffer(ctx context.Context, registration *mem.Registration) {
	select {
	case <-registration.Offered():
	case <-ctx.Done():
	case <-time.After(r.config.Timeout):
	}
}

func (r *Rank) allocHost(ctx context.Context, sizes []int) (own unsafe.Pointer, w window, err error) {
	if len(r.windows) == call.MaxWindows {
		return nil, w, fault.Invalidf("the communicator has %d allocated buffers, its limit; free some, or cut several "+
			"from one with Sub", call.MaxWindows)
	}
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
	if err := agree.Succeeded(ctx, r.Group, failure); err != nil {
		if failure == nil {
			_ = memory.Unmap(mapped)
		}
		return nil, w, err
	}
	return unsafe.Pointer(&mapped[0]), window{mapped: mapped}, nil
}

// Register is collective, and lets peers reach the caller's device memory directly.
func (r *Rank) Register(ctx context.Context, region call.Region, ofWindow bool, failure error) error {
	r.control.Lock()
	defer r.control.Unlock()
	if _, taken := r.windows[region.Address()]; taken && failure == nil {
		failure = fault.Invalidf("the buffer is already registered; Free it first")
	}
	return r.together(ctx, "Register", 0, failure, func(ctx context.Context, _ []int) error {
		registration, err := r.registerTogether(ctx, region.Device, region.Bytes, ofWindow)
		if err == nil {
			r.addWindow(region.Device, window{registration: registration})
		}
		return err
	})
}

// Unregister undoes Register on this rank alone.
func (r *Rank) Unregister(ctx context.Context, address uintptr) error {
	r.control.Lock()
	defer r.control.Unlock()
	w := r.windows[address]
	if w.registration == nil || w.block != nil {
		return fault.Invalidf("the buffer is not one that Register took; pass that buffer, once")
	}
	delete(r.windows, address)
	return r.registry.Release(ctx, w.registration, r.GPU.AwaitEvent)
}

// Free is collective, and undoes Alloc or Register once the calls before it are complete.
func (r *Rank) Free(ctx context.Context, address uintptr) (failure error) {
	r.control.Lock()
	defer r.control.Unlock()
	w, found := r.windows[address]
	switch failure = r.checkNoWindowIn(address, w.allocated); {
	case r.Monitor.Err() != nil || failure != nil:
	case !found:
		failure = fault.Invalidf("the buffer is not one that Alloc returned or Register took; pass that buffer, once")
	case r.GPU != nil:
		failure = r.GPU.Drain(ctx)
	default:
		failure = r.Host.Wait(ctx, nil)
	}
	return r.together(ctx, "Free", w.number, failure, func(ctx context.Context, numbers []int) error {
		if other := slices.IndexFunc(numbers, func(number int) bool { return number != numbers[0] }); other >= 0 {
			return fault.Invalidf("ranks 0 and %d passed buffers from different calls; free them in the same order", other)
		}
		delete(r.windows, address)
		return r.closeWindow(ctx, w)
	})
}

func (r *Rank) closeWindow(ctx context.Context, w window) (err error) {
	if !r.devices.any() {
		r.Host.CloseWindow(w.index)
		return memory.Unmap(w.mapped)
	}
	if r.GPU == nil {
		err = memory.Unmap(w.mapped)
	} else if err = r.deregister(ctx, w.registration); err == nil && w.block != nil {
		err = r.heap.Release(w.block, true)
	}
	// Freeing waits for every kernel of a context, so no peer launches until it is done.
	return agree.Succeeded(ctx, r.Group, err)
}
