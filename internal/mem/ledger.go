package mem

import (
	"errors"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/device/driver"
)

// ledger frees memory when that is safe. A peer of the same process uses a rank's memory without a
// mapping of its own, so memory stays until its last holder lets go. And freeing waits for every kernel
// of the context, which may be a peer's that waits for the rank that is freeing. So while ranks share a
// context, its memory is kept for reuse instead.
type ledger struct {
	mu        sync.Mutex
	allocated map[driver.Ptr]*Block
	idle      []*Block
	sharers   map[driver.Device]int
}

var process = ledger{allocated: map[driver.Ptr]*Block{}, sharers: map[driver.Device]int{}}

// allocate returns a block that is zeroed if it is on the host, and uninitialised if it is on a device.
func (l *ledger) allocate(device driver.Device, kind Kind, bytes int) (b *Block, err error) {
	if b = l.reuse(device, kind, bytes); b == nil {
		if b, err = newBlock(device, kind, bytes); err != nil {
			return nil, err
		}
	} else {
		clear(b.Host)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	b.holders, l.allocated[b.Address] = 1, b
	return b, nil
}

func (l *ledger) reuse(device driver.Device, kind Kind, bytes int) *Block {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.IndexFunc(l.idle, func(b *Block) bool {
		return b.device == device && b.Bytes == bytes && b.kind == kind && !b.exported && !b.vacant.Load()
	})
	if i < 0 {
		return nil
	}
	b := l.idle[i]
	l.idle = slices.Delete(l.idle, i, i+1)
	return b
}

// hold adds a holder to the block at an address. For a caller's memory it returns a block that frees nothing.
func (l *ledger) hold(address driver.Ptr) *Block {
	l.mu.Lock()
	defer l.mu.Unlock()
	b := l.allocated[address]
	if b == nil {
		b = &Block{Address: address}
	}
	b.holders++
	return b
}

func (l *ledger) release(b *Block, now bool) error {
	l.mu.Lock()
	b.holders--
	last := b.holders == 0 && b.free != nil
	if last && b.kind != mapped {
		delete(l.allocated, b.Address)
	}
	keep := last && !now && l.sharers[b.device] > 0
	if keep {
		l.idle = append(l.idle, b)
	}
	l.mu.Unlock()
	if !last || keep {
		return nil
	}
	return b.free()
}

// share counts a rank that has a peer in its own context.
func (l *ledger) share(device driver.Device) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sharers[device]++
}

// unshare undoes share. The last rank frees what was kept.
func (l *ledger) unshare(device driver.Device) (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.sharers[device]--; l.sharers[device] > 0 {
		return nil
	}
	delete(l.sharers, device)
	l.idle = slices.DeleteFunc(l.idle, func(b *Block) bool {
		if b.device == device {
			err = errors.Join(err, b.free())
		}
		return b.device == device
	})
	return err
}
