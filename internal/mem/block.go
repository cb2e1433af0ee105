package mem

import (
	"errors"
	"os"
	"sync/atomic"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/memory"
)

// Kind is a kind of memory that a rank allocates.
type Kind uint8

// The kinds.
const (
	// Scratch is device memory that running kernels of several GPUs poll and write.
	Scratch Kind = iota
	// Window is device memory for the caller.
	Window
	// Vacatable is device memory for the rank's own kernels, which Heap.Vacate takes.
	Vacatable
	// Pinned is host memory that kernels use, and SharedHost the same for other processes too.
	Pinned
	SharedHost
	mapped
)

// Block is memory that kernels can use.
type Block struct {
	Address driver.Ptr
	Bytes   int
	// Host is the same memory as the host sees it. It is nil for device memory.
	Host []byte

	device driver.Device
	kind   Kind
	file   *os.File
	// free is nil for a caller's memory.
	free       func() error
	unmapWaits bool
	vacant     atomic.Bool
	// The ledger's lock guards these. Another process may still write to a block that was exported.
	holders  int
	exported bool
}

// Offer tells a peer of the same machine how to reach some memory.
type Offer struct {
	// Address is where its owner's kernels find it.
	Address driver.Ptr
	Bytes   int
	OnHost  bool
	// Handle is empty if the offer is only for the same process. Its files travel beside the offer.
	Handle driver.Handle
}

// Offer describes the block to a peer. The offer is valid until the block is freed.
func (b *Block) Offer(otherProcess bool) (offer Offer, err error) {
	offer = Offer{Address: b.Address, Bytes: b.Bytes, OnHost: b.Host != nil}
	if !otherProcess {
		return offer, nil
	}
	if offer.OnHost {
		offer.Handle.Files = []*os.File{b.file}
	} else if offer.Handle, err = b.device.Share(b.Address, b.Bytes); err != nil {
		return offer, err
	}
	process.mu.Lock()
	defer process.mu.Unlock()
	if free := b.free; !offer.OnHost {
		b.free = func() error { offer.Handle.Close(); return free() }
	}
	b.exported = true
	return offer, nil
}

func newBlock(device driver.Device, kind Kind, bytes int) (b *Block, err error) {
	b = &Block{Bytes: bytes, device: device, kind: kind}
	b.free = func() error { return device.Free(b.Address) }
	switch kind {
	case Scratch:
		b.Address, err = device.AllocScratch(bytes)
	case Window, Vacatable:
		b.Address, err = device.AllocMappable(bytes)
	case Pinned:
		err = b.pin(memory.MapPrivate(wholePages(bytes)))
	default:
		err = b.pinNewFile()
	}
	return b, err
}

func wholePages(bytes int) int { return call.RoundUp(bytes, os.Getpagesize()) }

func (b *Block) pinNewFile() (err error) {
	if b.file, err = memory.NewShared(wholePages(b.Bytes)); err != nil {
		return err
	}
	if err := b.pin(memory.MapShared(b.file, wholePages(b.Bytes))); err != nil {
		return errors.Join(err, b.file.Close())
	}
	unpin := b.free
	b.free = func() error { return errors.Join(unpin(), b.file.Close()) }
	return nil
}

// pin makes newly mapped host memory the block's, and lets kernels use it. It takes the results of the mapping call.
func (b *Block) pin(host []byte, err error) error {
	if err != nil {
		return err
	}
	if b.Address, err = b.device.Pin(host); err != nil {
		return errors.Join(err, memory.Unmap(host))
	}
	b.Host, b.free = host, func() error { return errors.Join(b.device.Unpin(host), memory.Unmap(host)) }
	return nil
}

// mapOffer maps another process's memory.
func mapOffer(device driver.Device, offer Offer) (*Block, error) {
	b := &Block{Bytes: offer.Bytes, device: device, kind: mapped, holders: 1}
	if !offer.OnHost {
		mapping, err := device.Map(offer.Handle)
		b.Address, b.free, b.unmapWaits = mapping.Address, mapping.Unmap, mapping.UnmapWaits
		return b, err
	}
	if len(offer.Handle.Files) != 1 {
		return nil, errors.New("an offer of host memory came without its file")
	}
	return b, b.pin(memory.MapShared(offer.Handle.Files[0], wholePages(offer.Bytes)))
}
