package main

// #include "core.h"
import "C"

import (
	"context"
	"strings"
	"sync"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/fault"
)

type communicator struct {
	*comm.Comm
	gpus driver.Driver // nil without a GPU
	// fnuz says that C's 8-bit floats, which are the GPU's own, are the FNUZ ones.
	fnuz bool
	// registrations holds a *mem.Registration for each handle.
	registrations sync.Map
}

var communicators = table[*communicator]{
	missing: fault.Error{Kind: fault.Closed, Detail: "make a new one, or close it after its last call"},
}

func withComm(handle C.shoal_comm, e *C.shoal_error, use func(*communicator) error) C.int {
	c, err := communicators.get(uint64(handle))
	if err == nil {
		err = use(c)
	}
	return report(err, e)
}

// adopt makes a communicator and stores its handle, or zero if there is none.
func adopt(w *C.shoal_wait, gpus driver.Driver, handle *C.shoal_comm, create func(context.Context) (*comm.Comm, error)) error {
	*handle = 0
	return aside(w, func(ctx context.Context) error {
		c, err := create(ctx)
		if c != nil {
			*handle = C.shoal_comm(communicators.add(&communicator{Comm: c, gpus: gpus, fnuz: c.FNUZ()}))
		}
		return err
	})
}

//export shoal_go_new_id
func shoal_go_new_id(out *C.shoal_id, e *C.shoal_error) (status C.int) {
	id, err := comm.NewID()
	*(*bootstrap.ID)(unsafe.Pointer(out)) = id
	return report(err, e)
}

//export shoal_go_join
func shoal_go_join(m *C.shoal_membership, w *C.shoal_wait, handle *C.shoal_comm, e *C.shoal_error) C.int {
	options := []comm.JoinOption{namesIn(m)}
	var gpus driver.Driver
	if m.device >= 0 {
		options = append(options, comm.JoinOption{Ordinals: []int{int(m.device)}})
		gpus, _ = device.OpenDriver() // joining gives its error to every rank
	}
	defaults := map[string]string{}
	for _, entry := range goStrings(m.defaults) {
		name, value, _ := strings.Cut(entry, "=")
		defaults[name] = value
	}
	ids := []bootstrap.ID{*(*bootstrap.ID)(unsafe.Pointer(&m.id))}
	ids = append(ids, unsafe.Slice((*bootstrap.ID)(unsafe.Pointer(m.more_ids)), m.more_id_count)...)
	return report(adopt(w, gpus, handle, func(ctx context.Context) (*comm.Comm, error) {
		ctx = config.WithDefaults(ctx, defaults)
		if m.size != 1 || m.rank != 0 {
			return comm.Join(ctx, ids, int(m.rank), int(m.size), options)
		}
		alone, err := comm.Local(ctx, 1, options)
		if err != nil {
			return nil, err
		}
		return alone[0], nil
	}), e)
}

//export shoal_go_split
func shoal_go_split(parent C.shoal_comm, color, key C.int, w *C.shoal_wait, child *C.shoal_comm, e *C.shoal_error) C.int {
	return withComm(parent, e, func(c *communicator) error {
		return adopt(w, c.gpus, child, func(ctx context.Context) (*comm.Comm, error) {
			return c.Split(ctx, int(color), int(key))
		})
	})
}

//export shoal_go_shrink
func shoal_go_shrink(parent C.shoal_comm, excluded *C.int, count C.int, w *C.shoal_wait, child *C.shoal_comm, e *C.shoal_error) C.int {
	if count < 0 || excluded == nil && count > 0 {
		return report(fault.Invalidf("cannot exclude %d ranks at %p; pass a list and its length", count, excluded), e)
	}
	var ranks []int
	for _, rank := range unsafe.Slice(excluded, count) {
		ranks = append(ranks, int(rank))
	}
	return withComm(parent, e, func(c *communicator) error {
		return adopt(w, c.gpus, child, func(ctx context.Context) (*comm.Comm, error) { return c.Shrink(ctx, ranks) })
	})
}

//export shoal_go_describe
func shoal_go_describe(handle C.shoal_comm, rank, size *C.int, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error {
		*rank, *size = C.int(c.Rank()), C.int(c.Size())
		return nil
	})
}

//export shoal_go_health
func shoal_go_health(handle C.shoal_comm, e *C.shoal_error) C.int {
	return withComm(handle, e, (*communicator).Err)
}

//export shoal_go_culprits
func shoal_go_culprits(handle C.shoal_comm, ranks, count *C.int, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error {
		blamed := c.Culprits()
		for i, rank := range blamed {
			unsafe.Slice(ranks, c.Size())[i] = C.int(rank)
		}
		*count = C.int(len(blamed))
		return nil
	})
}

//export shoal_go_set_timeout
func shoal_go_set_timeout(handle C.shoal_comm, timeout C.int64_t, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error { return c.SetTimeout(time.Duration(timeout)) })
}

//export shoal_go_idle
func shoal_go_idle(handle C.shoal_comm, idle *C.int, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error {
		*idle = cBool(c.Idle())
		return nil
	})
}

//export shoal_go_suspend
func shoal_go_suspend(handle C.shoal_comm, w *C.shoal_wait, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error { return aside(w, c.Suspend) })
}

//export shoal_go_resume
func shoal_go_resume(handle C.shoal_comm, w *C.shoal_wait, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error { return aside(w, c.Resume) })
}

//export shoal_go_gpu_memory
func shoal_go_gpu_memory(handle C.shoal_comm, use *C.shoal_gpu_memory_use, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error {
		m := c.GPUMemory()
		use.suspendable, use.persistent, use.suspended = C.uint64_t(m.Suspendable), C.uint64_t(m.Persistent), cBool(m.Suspended)
		return nil
	})
}

//export shoal_go_abort
func shoal_go_abort(handle C.shoal_comm, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error {
		c.Abort()
		return nil
	})
}

//export shoal_go_close
func shoal_go_close(handle C.shoal_comm, e *C.shoal_error) C.int {
	defer communicators.remove(uint64(handle)) // until then, an abort must find it
	return withComm(handle, e, func(c *communicator) error {
		return aside(nil, func(context.Context) error {
			c.logDirectCalls()
			return c.Close()
		})
	})
}
