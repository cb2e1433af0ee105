package main

// #include "core.h"
import "C"

import (
	"context"
	"sync"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/fault"
)

type work struct {
	comm.Work
	cancel context.CancelFunc
}

var works = table[*work]{missing: fault.Error{Kind: fault.Invalid, Detail: "the work has been finished already"}}

// unusedWorks spares calls that end at once an allocation.
var unusedWorks = sync.Pool{New: func() any { return new(work) }}

func withWork(handle C.shoal_work, e *C.shoal_error, use func(*work) error) C.int {
	started, err := works.get(uint64(handle))
	if err == nil {
		err = use(started)
	}
	return report(err, e)
}

func cBool(value bool) C.int {
	if value {
		return 1
	}
	return 0
}

//export shoal_go_start
func shoal_go_start(calls *C.shoal_call, count C.size_t, timeout C.int64_t, handle *C.shoal_work, e *C.shoal_error) C.int {
	ctx, cancel, _ := contextOf(&C.shoal_wait{timeout_ns: timeout}) // only a scope can be missing
	started := unusedWorks.Get().(*work)
	var err error
	if count == 1 && calls.place == C.SHOAL_ON_HOST && !isOneSided(calls) {
		err = new(translation).issue(ctx, calls, nil, &started.Handle)
	} else {
		err = together(ctx, unsafe.Slice(calls, count), func(g *comm.Group) error { return g.Start(ctx, &started.Handle) })
	}
	switch *handle = 0; {
	case err != nil:
		_ = started.Finish(ctx)
		cancel()
	case started.Handle.Empty():
		unusedWorks.Put(started)
		cancel()
	default:
		started.cancel = cancel
		*handle = C.shoal_work(works.add(started))
	}
	return report(err, e)
}

//export shoal_go_mark_stream
func shoal_go_mark_stream(member C.shoal_comm, stream uintptr, handle *C.shoal_work, e *C.shoal_error) C.int {
	return withComm(member, e, func(c *communicator) error {
		marked := &work{cancel: func() {}}
		err := c.Mark(stream, &marked.Handle)
		if err == nil {
			*handle = C.shoal_work(works.add(marked))
		}
		return err
	})
}

//export shoal_go_test
func shoal_go_test(handle C.shoal_work, done *C.int, e *C.shoal_error) C.int {
	*done = 0
	return withWork(handle, e, func(started *work) error {
		*done = cBool(started.Ended())
		return nil
	})
}

//export shoal_go_wait_for
func shoal_go_wait_for(handle C.shoal_work, w *C.shoal_wait, limit C.int64_t, done *C.int, e *C.shoal_error) C.int {
	*done = 0
	var until time.Time
	if limit > 0 {
		until = time.Now().Add(time.Duration(limit))
	}
	return withWork(handle, e, func(started *work) error {
		return inEngine(w, func(ctx context.Context) error {
			ended, err := started.Await(ctx, until)
			*done = cBool(ended)
			return err
		})
	})
}

//export shoal_go_finish
func shoal_go_finish(handle C.shoal_work, w *C.shoal_wait, e *C.shoal_error) C.int {
	return withWork(handle, e, func(started *work) error {
		defer works.remove(uint64(handle))
		defer started.cancel()
		return inEngine(w, started.Finish)
	})
}

var queues = table[*comm.Queue]{missing: fault.Error{Kind: fault.Closed, Detail: "the queue has ended"}}

//export shoal_go_queue_new
func shoal_go_queue_new(handle *C.shoal_queue, _ *C.shoal_error) C.int {
	*handle = C.shoal_queue(queues.add(comm.NewQueue()))
	return C.SHOAL_OK
}

//export shoal_go_watch
func shoal_go_watch(handle C.shoal_work, queue C.shoal_queue, token C.uint64_t, e *C.shoal_error) C.int {
	return withWork(handle, e, func(started *work) error {
		q, err := queues.get(uint64(queue))
		if err != nil {
			return err
		}
		return q.Watch(&started.Work, uint64(token))
	})
}

//export shoal_go_queue_next
func shoal_go_queue_next(handle C.shoal_queue, token *C.uint64_t, e *C.shoal_error) C.int {
	q, err := queues.get(uint64(handle))
	if err != nil {
		return report(err, e)
	}
	next, ok := q.Next()
	if !ok {
		queues.remove(uint64(handle))
		return report(&queues.missing, e)
	}
	*token = C.uint64_t(next)
	return C.SHOAL_OK
}

//export shoal_go_queue_end
func shoal_go_queue_end(handle C.shoal_queue, e *C.shoal_error) C.int {
	q, err := queues.get(uint64(handle))
	if err == nil {
		q.End()
	}
	return report(err, e)
}
