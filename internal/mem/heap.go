// Package mem holds the memory that a rank's kernels use: what the rank allocates for itself, what it maps of its
// peers', and what the caller has registered.
package mem

import (
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/device/driver"
)

// opened holds the driver.Device for each driver.UUID that has had a Heap.
var opened sync.Map

// Heap is one rank's memory on, or for, its GPU. Close releases whatever is left. It is safe for concurrent use.
type Heap struct {
	Device driver.Device
	// Stream is for the rank's own copies, which must not wait for the caller's work.
	Stream driver.Stream
	// SharedContext says that another rank of this process has the same device.
	SharedContext bool

	mu sync.Mutex
	// held counts the heap's holds on each block, and own marks those that it allocated.
	held    map[*Block]int
	own     map[*Block]bool
	backlog *backlog

	closing   chan struct{}
	unmapping sync.WaitGroup
	// lateToClose says that an owner has waited in vain for this rank to close a window, so the next need not.
	lateToClose atomic.Bool
}

// NewHeap returns a heap that holds nothing.
func NewHeap(device driver.Device, sharedContext bool) (*Heap, error) {
	stream, err := newServiceStream(device)
	if err != nil {
		return nil, err
	}
	opened.Store(device.Info().UUID, device)
	if sharedContext {
		process.share(device)
	}
	return &Heap{
		Device: device, Stream: stream, SharedContext: sharedContext,
		held: map[*Block]int{}, own: map[*Block]bool{}, closing: make(chan struct{}),
	}, nil
}

// newServiceStream returns a stream that kernels cannot hold up, since they may be waiting for what it writes.
func newServiceStream(device driver.Device) (driver.Stream, error) {
	if sharer, ok := device.(driver.QueueSharer); ok {
		return sharer.NewServiceStream()
	}
	return device.NewStream(true)
}

// EnablePeer lets kernels use the memory of another GPU, on which this process has a heap.
func (h *Heap) EnablePeer(id driver.UUID) error {
	if id == h.Device.Info().UUID {
		return nil
	}
	peer, ok := opened.Load(id)
	if !ok {
		return errors.New("a rank of this process uses a GPU that the process has not opened")
	}
	return h.Device.EnablePeer(peer.(driver.Device))
}

// Alloc returns a block of zeros.
func (h *Heap) Alloc(kind Kind, bytes int) (*Block, error) {
	b, err := process.allocate(h.Device, kind, max(bytes, 1))
	if err != nil {
		return nil, err
	}
	h.keep(b, true)
	if b.Host != nil {
		return b, nil
	}
	if err := h.Device.Zero(b.Address, b.Bytes, h.Stream); err != nil {
		return nil, errors.Join(err, h.Release(b, false))
	}
	return b, nil
}

// Map lets kernels use what a peer has offered. The offer's files stay the caller's.
func (h *Heap) Map(offer Offer, sameProcess bool) (b *Block, err error) {
	switch {
	case sameProcess && !offer.OnHost && !h.Device.Reaches(offer.Address, offer.Bytes):
		return nil, fmt.Errorf("%s has no access to the memory", h.Device.Info().Name)
	case sameProcess:
		b = process.hold(offer.Address)
	default:
		if b, err = mapOffer(h.Device, offer); err != nil {
			return nil, err
		}
	}
	h.keep(b, false)
	return b, nil
}

func (h *Heap) keep(b *Block, own bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.held[b]++
	if own {
		h.own[b] = true
	}
}

// Release undoes Alloc or Map. That may wait for every kernel of the context, so while ranks share one it is put off,
// unless the caller asks for it now.
func (h *Heap) Release(b *Block, now bool) error {
	if !h.forget(b) {
		return nil
	}
	return process.release(b, now)
}

func (h *Heap) forget(b *Block) (held bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	held = h.held[b] > 0
	if h.held[b]--; h.held[b] <= 0 {
		delete(h.held, b)
		delete(h.own, b)
	}
	return held
}

// AwaitKernels returns when all that was queued on the device has ended, replays of graphs too. Unpinning waits for that,
// and unlike synchronising the context it spoils no other thread's capture.
func (h *Heap) AwaitKernels() error {
	page, err := h.Alloc(Pinned, 1)
	if err != nil {
		return err
	}
	return h.Release(page, true)
}

// Upload returns once the data is on the device.
func (h *Heap) Upload(to driver.Ptr, data []byte) error { return h.Device.Upload(to, data, h.Stream) }

// Bytes returns how much the rank has allocated for itself, which leaves out windows.
func (h *Heap) Bytes() (bytes int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for b := range h.own {
		if b.kind != Window && !b.vacant.Load() {
			bytes += b.Bytes
		}
	}
	return bytes
}

// Close must not be called while a kernel can still use the memory.
func (h *Heap) Close() error {
	launchers.Delete(h)
	close(h.closing)
	h.unmapping.Wait()
	h.mu.Lock()
	held := maps.Clone(h.held)
	h.mu.Unlock()
	err := h.Device.DestroyStream(h.Stream)
	for b, holds := range held {
		for range holds {
			err = errors.Join(err, h.Release(b, false))
		}
	}
	if h.SharedContext {
		err = errors.Join(err, process.unshare(h.Device))
	}
	return err
}
