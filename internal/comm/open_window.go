package comm

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/onesided"
)

// Window is one rank's end of memory that its peers may put into.
type Window struct {
	call.Window
	comm *Comm
	// own keeps a Go slice alive.
	own Buffer
	// On a rank with a GPU, unmap releases the window's mappings. A rank without one has a slot on its board instead.
	unmap  func(context.Context) error
	slot   int
	closed atomic.Bool
}

// withdrawalTime bounds the wait for a piece of a put that is in flight when a window is closed. The communicator then
// fails, because PyTorch's watchdog deregisters memory before it aborts calls that hang.
const withdrawalTime = 30 * time.Second

// oneSided is what a rank has for puts and signals, from its first window on. Rank.control guards the plain fields.
type oneSided struct {
	enabled atomic.Bool
	windows []*Window
	opened  int
	// host is nil on a rank with a GPU. Its board lies in shared, and writable lists the other processes there that the
	// kernel lets it write.
	host     atomic.Pointer[onesided.Host]
	shared   []byte
	writable []int
	// remote is nil while memory joins all ranks.
	remote atomic.Pointer[remote]
}

// EnableSignals is collective, and lets the ranks signal each other before they have a window.
func (c *Comm) EnableSignals(ctx context.Context) error {
	if err := c.ready(ctx); err != nil {
		return err
	}
	r := c.parts
	r.control.Lock()
	defer r.control.Unlock()
	return r.together(ctx, "EnableSignals", 0, nil, func(ctx context.Context, _ []int) error { return r.enableSignals(ctx) })
}

func (r *Rank) enableSignals(ctx context.Context) (err error) {
	if r.oneSided.enabled.Load() {
		return nil
	}
	if r.devices.any() {
		err = r.openGPUSignals(ctx)
	}
	if err == nil && slices.Contains(r.devices, nil) {
		err = r.openBoard(ctx)
	}
	if err == nil {
		err = r.openRemote(ctx, r.signalsInMemory)
	}
	r.oneSided.enabled.Store(err == nil)
	return err
}

// OpenWindow is collective. A rank with a bad argument still takes part, so that the others fail too.
func (c *Comm) OpenWindow(ctx context.Context, b Buffer) (*Window, error) {
	if err := c.ready(ctx); err != nil {
		return nil, err
	}
	r, w := c.parts, &Window{comm: c, own: b, slot: noSlot}
	r.control.Lock()
	defer r.control.Unlock()
	err := r.together(ctx, "OpenWindow", b.bytes(), c.checkPlace(&b, "window"), func(ctx context.Context, sizes []int) error {
		if err := r.enableSignals(ctx); err != nil {
			return err
		}
		r.oneSided.opened++
		w.Number, w.Window.Bytes, w.Bases = r.oneSided.opened, sizes, make([]uintptr, len(sizes))
		return r.connectWindow(ctx, w)
	})
	if err != nil {
		_ = r.releaseWindow(ctx, w) // the first error is the one that matters
		return nil, err
	}
	r.oneSided.windows = append(r.oneSided.windows, w)
	return w, nil
}

// connectWindow returns when every rank is ready for puts.
func (r *Rank) connectWindow(ctx context.Context, w *Window) (err error) {
	if r.devices.any() {
		w.unmap, err = r.mapOnGPUs(ctx, &w.Window, w.own.region())
	}
	if err == nil && slices.Contains(r.devices, nil) {
		err = r.mapOnHosts(ctx, w)
	}
	if err == nil {
		err = r.openRemote(ctx, func(peer int) bool { return r.putsInMemory(&w.Window, peer) })
	}
	if n := r.oneSided.remote.Load(); err == nil && n != nil {
		n.expose(w)
		err = agree.Succeeded(ctx, r.Group, nil)
	}
	return err
}

// Comm returns the window's communicator, or nil.
func (w *Window) Comm() *Comm {
	if w == nil {
		return nil
	}
	return w.comm
}

func (w *Window) checkOpen() error {
	switch {
	case w == nil:
		return fault.Invalidf("the window is nil; make one with OpenWindow")
	case w.closed.Load():
		return fault.Invalidf("the window is closed; close it after its last call")
	}
	return nil
}

// Bytes returns the length of a rank's part, or 0 if there is no such rank.
func (w *Window) Bytes(rank int) int {
	if w == nil || rank < 0 || rank >= len(w.Window.Bytes) {
		return 0
	}
	return w.Window.Bytes[rank]
}

// Peer returns a rank's part, as elements of this rank's type, if it is mapped here.
func (w *Window) Peer(rank int) (b Buffer, mapped bool) {
	if w.Bytes(rank) == 0 || w.closed.Load() || !w.comm.isOpen() || w.Bases[rank] == 0 {
		return Buffer{}, false
	}
	t := w.own.Type
	if w.comm.parts.GPU != nil {
		return DeviceBuffer(w.Bases[rank], t, w.Bytes(rank)/t.Size()), true
	}
	return Buffer{Host: memory.Pointer(w.Bases[rank]), Count: w.Bytes(rank) / t.Size(), Traits: Traits{Type: t, Made: true}}, true
}

// Close is collective, and returns when all earlier puts of all ranks have landed.
func (w *Window) Close(ctx context.Context) error {
	if w == nil || w.closed.Load() {
		return nil
	}
	if err := w.comm.ready(ctx); err != nil {
		return err
	}
	r := w.comm.parts
	r.control.Lock()
	defer r.control.Unlock()
	if w.closed.Load() { // by another goroutine, for which the peers have made their one call
		return nil
	}
	var failure error
	if r.GPU != nil {
		failure = r.GPU.Drain(ctx)
	} else {
		failure = r.Host.AwaitPuts(ctx)
	}
	return r.together(ctx, "CloseWindow", w.Number, failure, func(ctx context.Context, numbers []int) error {
		if other := slices.IndexFunc(numbers, func(number int) bool { return number != numbers[0] }); other >= 0 {
			return fault.Invalidf("ranks 0 and %d closed different windows; close them in the same order", other)
		}
		if n := r.oneSided.remote.Load(); n != nil {
			if err := agree.Succeeded(ctx, r.Group, n.await(ctx, (*onesided.Agent).Flush)); err != nil {
				return err
			}
		}
		return agree.Succeeded(ctx, r.Group, r.releaseWindow(ctx, w))
	})
}

// Release closes the window on this rank alone. It does nothing a second time, or after the communicator's Close.
func (w *Window) Release(ctx context.Context) error {
	if w == nil {
		return nil
	}
	r := w.comm.parts
	r.control.Lock()
	defer r.control.Unlock()
	return r.releaseWindow(ctx, w)
}

func (r *Rank) releaseWindow(ctx context.Context, w *Window) error {
	if w.closed.Swap(true) || !w.comm.isOpen() {
		return nil
	}
	r.oneSided.windows = slices.DeleteFunc(r.oneSided.windows, func(other *Window) bool { return other == w })
	n := r.oneSided.remote.Load()
	limited, cancel := context.WithTimeout(ctx, withdrawalTime)
	defer cancel()
	err := n.withdraw(limited, w)
	if err != nil && n.windows != nil && n.windows.Delivering() {
		_ = r.GPU.Drain(ctx) // a kernel ends its copy before it notices the failure
	}
	if w.slot != noSlot {
		err = errors.Join(err, r.oneSided.host.Load().Shut(ctx, w.slot))
	}
	if w.unmap != nil {
		err = errors.Join(err, w.unmap(ctx))
	}
	if failed := r.Monitor.Err() != nil; failed { // the calls tell of that, and the memory is free all the same
		err = nil
	}
	return err
}

// checkNoWindowIn keeps Free from taking memory that puts may still write. It needs Rank.control.
func (r *Rank) checkNoWindowIn(address uintptr, bytes int) error {
	for _, w := range r.oneSided.windows {
		if w.own.Count > 0 && w.own.Pointer()-address < uintptr(bytes) {
			return fault.Invalidf("a window on the buffer is still open; close it first")
		}
	}
	return nil
}

// drainWindows lets the network have the puts that are complete here. The monitor must still be running.
func (r *Rank) drainWindows() error {
	healthy := r.Monitor.Err() == nil
	err := r.oneSided.remote.Load().await(r.Monitor.UntilAbort(), (*onesided.Agent).Drain)
	if healthy && errors.Is(err, fault.Sentinels[fault.Timeout]) {
		return err
	}
	return nil // a rank that is lost or has aborted needs no data
}

// shutWindows keeps the neighbours out of the caller's memory.
func (r *Rank) shutWindows() error {
	if host := r.oneSided.host.Load(); host != nil {
		return host.Close(r.Monitor.UntilAbort())
	}
	return nil
}

// freeWindows must run after the group is closed, and before the links and the GPU are.
func (r *Rank) freeWindows() error {
	s := &r.oneSided
	err := errors.Join(r.shutWindows(), s.remote.Load().close())
	if s.shared != nil {
		err = errors.Join(err, memory.Unmap(s.shared))
	}
	s.windows, s.shared = nil, nil
	return err
}
