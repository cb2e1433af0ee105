package comm

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/memory"
)

// Window is one rank's end of memory that its peers may put into.
type Window struct {
	call.Window
	comm *Comm
	// own keeps a Go slice alive.
	own    Buffer
	unmap  func(context.Context) error
	closed atomic.Bool
}

// oneSided is what a rank has for puts and signals, from its first window on. Rank.control guards the plain fields.
type oneSided struct {
	enabled atomic.Bool
	windows []*Window
	opened  int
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
	r.oneSided.enabled.Store(err == nil)
	return err
}

// OpenWindow is collective. A rank with a bad argument still takes part, so that the others fail too.
func (c *Comm) OpenWindow(ctx context.Context, b Buffer) (*Window, error) {
	if err := c.ready(ctx); err != nil {
		return nil, err
	}
	r, w := c.parts, &Window{comm: c, own: b}
	r.control.Lock()
	defer r.control.Unlock()
	err := r.together(ctx, "OpenWindow", b.bytes(), c.checkPlace(&b, "window"), func(ctx context.Context, sizes []int) (err error) {
		if err := r.enableSignals(ctx); err != nil {
			return err
		}
		r.oneSided.opened++
		w.Number, w.Window.Bytes, w.Bases = r.oneSided.opened, sizes, make([]uintptr, len(sizes))
		if r.devices.any() {
			w.unmap, err = r.mapOnGPUs(ctx, &w.Window, b.region())
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	r.oneSided.windows = append(r.oneSided.windows, w)
	return w, nil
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
	if err := w.checkOpen(); err != nil {
		return err
	}
	if err := w.comm.ready(ctx); err != nil {
		return err
	}
	r := w.comm.parts
	r.control.Lock()
	defer r.control.Unlock()
	var failure error
	if r.GPU != nil {
		failure = r.GPU.Drain(ctx)
	}
	return r.together(ctx, "CloseWindow", w.Number, failure, func(ctx context.Context, numbers []int) error {
		if other := slices.IndexFunc(numbers, func(number int) bool { return number != numbers[0] }); other >= 0 {
			return fault.Invalidf("ranks 0 and %d closed different windows; close them in the same order", other)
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
	if w.unmap == nil {
		return nil
	}
	return w.unmap(ctx)
}
