package gpu

import (
	"errors"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/memory"
)

// allocation is device memory, or pinned host memory, that ranks of this process hold.
type allocation struct {
	device   driver.Device
	address  driver.Ptr
	bytes    int
	kind     kind
	pinned   []byte
	holders  int
	exported bool
}

// kind is what memory is for.
type kind uint8

const (
	forScratch kind = iota
	forHost
	forWindow
)

// ledger frees memory when that is safe. A peer of the same process uses a rank's memory without a
// mapping of its own, so memory stays until its last holder lets go. And freeing waits for every kernel
// of the context, which may be a peer's that waits for the rank that is freeing. So while ranks share a
// context, its memory is kept for reuse instead.
type ledger struct {
	mu      sync.Mutex
	held    map[driver.Ptr]*allocation
	idle    []*allocation
	sharers map[driver.Device]int
}

var process = ledger{held: map[driver.Ptr]*allocation{}, sharers: map[driver.Device]int{}}

// allocate returns uninitialised memory for the engine itself: scratch, or pinned host memory.
func (l *ledger) allocate(device driver.Device, bytes int, pinned bool) (*allocation, error) {
	if pinned {
		return l.allocateFor(forHost, device, bytes)
	}
	return l.allocateFor(forScratch, device, bytes)
}

func (l *ledger) allocateFor(kind kind, device driver.Device, bytes int) (*allocation, error) {
	a := l.reuse(kind, device, bytes)
	if a == nil {
		a = &allocation{device: device, bytes: bytes, kind: kind}
		if err := a.obtain(); err != nil {
			return nil, err
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	a.holders, l.held[a.address] = 1, a
	return a, nil
}

func (l *ledger) reuse(kind kind, device driver.Device, bytes int) *allocation {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Another process may still write to what it has imported.
	i := slices.IndexFunc(l.idle, func(a *allocation) bool {
		return a.device == device && a.bytes == bytes && a.kind == kind && !a.exported
	})
	if i < 0 {
		return nil
	}
	a := l.idle[i]
	l.idle = slices.Delete(l.idle, i, i+1)
	return a
}

// hold adds a holder to the allocation at an address. It returns nil for memory that is the caller's.
func (l *ledger) hold(address driver.Ptr) *allocation {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.held[address]
	if a != nil {
		a.holders++
	}
	return a
}

// drop lets go of an allocation. With quiet, the caller knows that no kernel is waiting for it.
func (l *ledger) drop(a *allocation, quiet bool) error {
	l.mu.Lock()
	if a.holders--; a.holders > 0 {
		l.mu.Unlock()
		return nil
	}
	delete(l.held, a.address)
	keep := l.sharers[a.device] > 0 && !quiet
	if keep {
		l.idle = append(l.idle, a)
	}
	l.mu.Unlock()
	if keep {
		return nil
	}
	return a.free()
}

// share counts a rank that has a peer in its own context.
func (l *ledger) share(device driver.Device) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sharers[device]++
}

// unshare undoes share. The last rank frees what was kept.
func (l *ledger) unshare(device driver.Device) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.sharers[device]--; l.sharers[device] > 0 {
		return nil
	}
	delete(l.sharers, device)
	var err error
	l.idle = slices.DeleteFunc(l.idle, func(a *allocation) bool {
		if a.device == device {
			err = errors.Join(err, a.free())
		}
		return a.device == device
	})
	return err
}

func (a *allocation) obtain() (err error) {
	switch a.kind {
	case forScratch:
		a.address, err = a.device.AllocScratch(a.bytes)
	case forWindow:
		a.address, err = a.device.Alloc(a.bytes)
	case forHost:
		err = a.pin()
	}
	return err
}

func (a *allocation) pin() (err error) {
	if a.pinned, err = memory.MapPrivate(a.bytes); err != nil {
		return err
	}
	if a.address, err = a.device.Pin(a.pinned); err != nil {
		return errors.Join(err, memory.Unmap(a.pinned))
	}
	return nil
}

func (a *allocation) free() error {
	if a.pinned == nil {
		return a.device.Free(a.address)
	}
	return errors.Join(a.device.Unpin(a.pinned), memory.Unmap(a.pinned))
}
