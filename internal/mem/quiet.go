package mem

import (
	"sync"
	"time"
)

// Unmapping ordinary device memory waits for every kernel of the context, and blocks all launches meanwhile. If one of
// those kernels waits for a peer that in turn needs this rank's next launch, none ends. So such memory is unmapped only
// while no communicator on the device has a kernel queued, and while none can queue one.

// quietPeriod is how often a rank looks for such a moment.
const quietPeriod = 2 * time.Millisecond

// Launcher is something that queues kernels which wait for peers.
type Launcher interface {
	// TryPause keeps it from launching until Resume, if it has no kernel queued. It does not block.
	TryPause() bool
	Resume()
}

// launchers holds the Launcher of each *Heap that has one.
var launchers sync.Map

// Attach names the launcher of the kernels that use the heap, until the heap is closed.
func (h *Heap) Attach(l Launcher) { launchers.Store(h, l) }

// backlog is mappings that wait for a quiet moment.
type backlog struct {
	blocks   []*Block
	since    time.Time
	released chan struct{}
}

// unmapWhenQuiet returns the backlog that the block has joined.
func (h *Heap) unmapWhenQuiet(b *Block) *backlog {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.backlog == nil {
		h.backlog = &backlog{since: time.Now(), released: make(chan struct{})}
		h.unmapping.Go(h.awaitQuiet)
	}
	h.backlog.blocks = append(h.backlog.blocks, b)
	return h.backlog
}

func (h *Heap) awaitQuiet() {
	for !h.unmapIfQuiet() {
		select {
		case <-h.closing:
			return
		case <-time.After(quietPeriod):
		}
	}
}

func (h *Heap) unmapIfQuiet() bool {
	for heap, l := range launchers.Range {
		if heap.(*Heap).Device != h.Device {
			continue
		}
		if !l.(Launcher).TryPause() {
			return false
		}
		defer l.(Launcher).Resume()
	}
	h.mu.Lock()
	waiting := h.backlog
	h.backlog = nil
	h.mu.Unlock()
	for _, b := range waiting.blocks {
		_ = h.Release(b, b.kind == mapped) // a broken device fails the next launch
	}
	close(waiting.released)
	return true
}
