package main

// #include "core.h"
import "C"

import (
	"context"
	"sync"
	"unsafe"

	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/fault"
)

var groups = sync.Pool{New: func() any { return new(comm.Group) }}

// together puts the calls in a group, and has launch make them.
func together(ctx context.Context, calls []C.shoal_call, launch func(*comm.Group) error) error {
	group := groups.Get().(*comm.Group)
	for i := range calls {
		if err := issue(ctx, &calls[i], group); err != nil {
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
			return issue(ctx, calls, nil)
		}
		return together(ctx, unsafe.Slice(calls, count), func(g *comm.Group) error { return g.Run(ctx) })
	}), e)
}

type work struct {
	sync.Mutex
	comm.Handle
	cancel context.CancelFunc
}

var works = table[*work]{missing: fault.Error{Kind: fault.Invalid, Detail: "the work has been finished already"}}

//export shoal_go_start
func shoal_go_start(calls *C.shoal_call, count C.size_t, timeout C.int64_t, handle *C.shoal_work, e *C.shoal_error) C.int {
	ctx, cancel, _ := contextOf(&C.shoal_wait{timeout_ns: timeout}) // only a scope can be missing
	started := &work{cancel: cancel}
	err := together(ctx, unsafe.Slice(calls, count), func(g *comm.Group) error { return g.Start(ctx, &started.Handle) })
	if err != nil {
		_ = started.Wait(ctx)
		cancel()
		return report(err, e)
	}
	*handle = C.shoal_work(works.add(started))
	return C.SHOAL_OK
}

//export shoal_go_test
func shoal_go_test(handle C.shoal_work, done *C.int, e *C.shoal_error) C.int {
	*done = 0
	started, err := works.get(uint64(handle))
	if err == nil && started.TryLock() { // or else another thread is waiting for it
		defer started.Unlock()
		if started.Done() {
			*done = 1
		}
	}
	return report(err, e)
}

//export shoal_go_finish
func shoal_go_finish(handle C.shoal_work, w *C.shoal_wait, e *C.shoal_error) C.int {
	started, err := works.get(uint64(handle))
	if err != nil {
		return report(err, e)
	}
	started.Lock()
	defer started.Unlock()
	defer works.remove(uint64(handle))
	defer started.cancel()
	return report(inEngine(w, started.Wait), e)
}

//export shoal_go_wait_for_stream
func shoal_go_wait_for_stream(handle C.shoal_comm, stream uintptr, w *C.shoal_wait, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error {
		return inEngine(w, func(ctx context.Context) error { return c.Wait(ctx, stream) })
	})
}
