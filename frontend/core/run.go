package main

// #include "core.h"
import "C"

import (
	"context"
	"sync"
	"unsafe"

	"github.com/shoal/shoal/internal/comm"
)

// NCCL's groups, and so PyTorch's, have the same collectives on every rank, in no order.
var groups = sync.Pool{New: func() any { return &comm.Group{Fused: true} }}

// together puts the calls in a group, and has launch make them.
func together(ctx context.Context, calls []C.shoal_call, launch func(*comm.Group) error) error {
	group := groups.Get().(*comm.Group)
	var t translation
	for i := range calls {
		if err := t.issue(ctx, &calls[i], group, nil); err != nil {
			return err // and the group is dropped with its calls
		}
	}
	defer groups.Put(group)
	return launch(group)
}

//export shoal_go_run
func shoal_go_run(calls *C.shoal_call, count C.size_t, w *C.shoal_wait, e *C.shoal_error) C.int {
	return report(inEngine(w, func(ctx context.Context) error {
		if count == 1 {
			return new(translation).issue(ctx, calls, nil, nil)
		}
		return together(ctx, unsafe.Slice(calls, count), func(g *comm.Group) error { return g.Run(ctx) })
	}), e)
}

//export shoal_go_wait_for_stream
func shoal_go_wait_for_stream(handle C.shoal_comm, stream uintptr, w *C.shoal_wait, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error {
		return inEngine(w, func(ctx context.Context) error { return c.Wait(ctx, stream) })
	})
}
