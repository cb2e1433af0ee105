package gpu

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/driver"
)

// minLendableBytes keeps a communicator's few loans for buffers that gain from them.
const minLendableBytes = 1 << 20

// Lendable is device memory that belongs to no communicator. Each opens it to its peers once a call uses it.
type Lendable struct {
	Address driver.Ptr
	device  driver.Device
	bytes   int
	handle  driver.IPCHandle
	freed   atomic.Bool
}

// lendables is replaced at each change, so that calls read it without a lock.
var lendables struct {
	sync.Mutex
	list atomic.Pointer[[]*Lendable]
}

func currentLendables() []*Lendable {
	if list := lendables.list.Load(); list != nil {
		return *list
	}
	return nil
}

// NewLendable returns uninitialised memory. What is small or cannot be exported is simply never lent.
func NewLendable(device driver.Device, bytes int) (l *Lendable, err error) {
	l = &Lendable{device: device, bytes: bytes}
	if l.Address, err = device.Alloc(bytes); err != nil || bytes < minLendableBytes {
		return l, err
	}
	if l.handle, err = device.Export(l.Address); err == nil {
		lendables.Lock()
		defer lendables.Unlock()
		lendables.list.Store(new(append(slices.Clone(currentLendables()), l)))
	}
	return l, nil
}

// Free needs no other rank. A peer's mapping keeps the memory from being reused until that peer's next large
// all-reduce but one, or its Close.
func (l *Lendable) Free() error {
	l.freed.Store(true)
	lendables.Lock()
	lendables.list.Store(new(slices.DeleteFunc(slices.Clone(currentLendables()), func(other *Lendable) bool { return other == l })))
	lendables.Unlock()
	return l.device.Free(l.Address)
}

func (l *Lendable) holds(region *call.Region) bool {
	offset := region.Device - l.Address
	return offset < uintptr(l.bytes) && int(offset)+region.Bytes <= l.bytes
}
