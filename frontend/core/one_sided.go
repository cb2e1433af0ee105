package main

// #include "core.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// This compiles only if C has Go's number.
var _ [call.Counters]struct{} = [C.SHOAL_COUNTERS]struct{}{}

type window struct {
	*comm.Window
	// registered is the address that gives collectives the direct path, or zero.
	registered uintptr
}

var windows = table[window]{missing: fault.Error{Kind: fault.Invalid, Detail: "the window is closed; close it after its last call"}}

func withWindow(handle C.shoal_window, e *C.shoal_error, use func(window) error) C.int {
	w, err := windows.get(uint64(handle))
	if err == nil {
		err = use(w)
	}
	return report(err, e)
}

//export shoal_go_open_window
func shoal_go_open_window(handle C.shoal_comm, address unsafe.Pointer, bytes C.size_t, w *C.shoal_wait, out *C.shoal_window, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error {
		count := int(min(bytes, comm.MaxBytes+1))
		b := hostBuffer(address, reduce.Uint8, count)
		if c.gpus != nil && (count == 0 || new(locator).memoryAt(c.gpus, address) != driver.Ordinary) {
			b = comm.DeviceBuffer(uintptr(address), reduce.Uint8, count)
		}
		return aside(w, func(ctx context.Context) error {
			opened, err := c.OpenWindow(ctx, b)
			if err != nil {
				return err
			}
			made := window{Window: opened}
			// Ranks without a GPU take part too. Collectives work on any memory, so a refusal is no error.
			switch why := opened.Register(ctx); {
			case why == nil:
				made.registered = uintptr(address)
			case c.Err() != nil || ctx.Err() != nil:
				return errors.Join(why, opened.Release(ctx))
			case c.gpus != nil:
				logRegistration(func() string {
					return fmt.Sprintf("The window at %p gives collectives no direct access, so they are staged: %v", address, why)
				})
			}
			*out = C.shoal_window(windows.add(made))
			return nil
		})
	})
}

//export shoal_go_close_window
func shoal_go_close_window(handle C.shoal_window, wait *C.shoal_wait, e *C.shoal_error) C.int {
	return withWindow(handle, e, func(w window) error { return aside(wait, w.Close) })
}

//export shoal_go_release_window
func shoal_go_release_window(handle C.shoal_window, e *C.shoal_error) C.int {
	w, err := windows.take(uint64(handle))
	if err != nil {
		return report(err, e)
	}
	return report(aside(nil, func(ctx context.Context) error {
		err := w.Release(ctx)
		if w.registered != 0 {
			err = errors.Join(err, w.Comm().Unregister(ctx, w.registered))
		}
		return err
	}), e)
}

//export shoal_go_window_part
func shoal_go_window_part(handle C.shoal_window, rank C.int, address *uintptr, bytes *C.size_t, e *C.shoal_error) C.int {
	return withWindow(handle, e, func(w window) error {
		part, _ := w.Peer(int(rank))
		*address, *bytes = part.Pointer(), C.size_t(w.Bytes(int(rank)))
		return nil
	})
}

//export shoal_go_enable_signals
func shoal_go_enable_signals(handle C.shoal_comm, w *C.shoal_wait, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error { return aside(w, c.EnableSignals) })
}

func isOneSided(call *C.shoal_call) bool {
	return call.collective >= C.SHOAL_PUT && call.collective <= C.SHOAL_WAIT_SIGNAL
}

// issueOneSided is issue for a put, a signal or a wait.
func (t *translation) issueOneSided(ctx context.Context, group *comm.Group) (err error) {
	given := t.call
	access := comm.Access{
		Kind: plan.Signal, Peer: int(given.root), Offset: int(min(given.offset, comm.MaxBytes)), InBytes: true,
		Signal: comm.Signal{Context: int(given.counter) / call.MaxSignals, Index: int(given.counter) % call.MaxSignals},
	}
	count := int(min(given.count, maxCount))
	t.onDevice = t.gpus != nil
	if given.collective == C.SHOAL_PUT || given.collective == C.SHOAL_PUT_SIGNAL {
		if access.Kind = plan.Put; given.collective == C.SHOAL_PUT_SIGNAL {
			access.Kind = plan.PutSignal
		}
		w, err := windows.get(uint64(given.window))
		if err != nil {
			return err
		}
		t.locate(unused, count)
		access.Window, access.Src = w.Window, t.buffer("source", given.src, count)
	}
	options := t.options(&comm.Options{Group: group})
	switch {
	case t.err != nil:
		return t.err
	case given.collective == C.SHOAL_WAIT_SIGNAL:
		return t.WaitSignal(ctx, []comm.Expected{{Peer: access.Peer, Count: count, Signal: access.Signal}}, options)
	}
	return t.Put(ctx, &access, options)
}
