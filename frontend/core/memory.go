package main

// #include "core.h"
import "C"

import (
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/memory"
)

type allocation struct {
	address, bytes uintptr
	kind           driver.Memory
	free           func() error
}

// allocations is sorted by address, and replaced at each change so that calls read it without a lock.
var allocations struct {
	sync.Mutex
	list atomic.Pointer[[]allocation]
}

func init() { allocations.list.Store(new([]allocation)) }

// findAllocation returns the index of the allocation that holds an address, or where one would go.
func findAllocation(list []allocation, address uintptr) (index int, found bool) {
	return slices.BinarySearchFunc(list, address, func(a allocation, address uintptr) int {
		switch {
		case address < a.address:
			return 1
		case address-a.address >= a.bytes:
			return -1
		}
		return 0
	})
}

// locator finds out what kind of memory buffers are in. Asking the driver costs more than the rest of a call in a group,
// so it remembers the latest spans of device memory. It must not outlive the calls, after which those may be freed.
type locator struct {
	spans [8]driver.Span
	next  int
}

func (l *locator) memoryAt(gpus driver.Driver, pointer unsafe.Pointer) driver.Memory {
	address := uintptr(pointer)
	for i := range l.spans {
		if l.spans[i].Holds(address) {
			return driver.OnDevice
		}
	}
	list := *allocations.list.Load()
	if i, found := findAllocation(list, address); found && list[i].kind == driver.OnDevice {
		return driver.OnDevice
	}
	kind, span := gpus.MemoryAt(address)
	l.spans[l.next], l.next = span, (l.next+1)%len(l.spans)
	return kind
}

func remember(a allocation, out *unsafe.Pointer) {
	allocations.Lock()
	defer allocations.Unlock()
	list := *allocations.list.Load()
	i, _ := findAllocation(list, a.address)
	allocations.list.Store(new(slices.Insert(slices.Clone(list), i, a)))
	*out = memory.Pointer(a.address)
}

func forget(address uintptr) (a allocation, found bool) {
	allocations.Lock()
	defer allocations.Unlock()
	list := *allocations.list.Load()
	i, found := findAllocation(list, address)
	if !found || list[i].address != address {
		return a, false
	}
	allocations.list.Store(new(slices.Delete(slices.Clone(list), i, i+1)))
	return list[i], true
}

//export shoal_go_memory_alloc
func shoal_go_memory_alloc(ordinal C.int, size C.size_t, out *unsafe.Pointer, e *C.shoal_error) C.int {
	bytes := max(int(min(size, 1<<62)), 1)
	if ordinal < 0 {
		mapped, err := memory.MapPrivate(bytes)
		if err == nil {
			free := func() error { return memory.Unmap(mapped) }
			remember(allocation{uintptr(unsafe.Pointer(&mapped[0])), uintptr(bytes), driver.Ordinary, free}, out)
		}
		return report(err, e)
	}
	device, err := openDevice(ordinal)
	if err != nil {
		return reportDevice(err, e)
	}
	address, err := device.AllocMappable(bytes)
	if err == nil {
		remember(allocation{address, uintptr(bytes), driver.OnDevice, func() error { return device.Free(address) }}, out)
	}
	return reportDevice(err, e)
}

//export shoal_go_memory_free
func shoal_go_memory_free(address unsafe.Pointer, e *C.shoal_error) C.int {
	a, found := forget(uintptr(address))
	if !found {
		return report(fault.Invalidf("the library did not allocate %p, or has freed it; pass the address that it gave, once", address), e)
	}
	return reportDevice(a.free(), e)
}
