package mem

import (
	"context"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/device/driver"
)

// A window is a registration whose peers keep its address themselves, because it is their calls that write or read it.
// Its owner may withdraw it at any time. A peer then stops using it, and unmaps it once no queued launch can.
//
// Where unmapping waits for all that is queued on the device, a peer does it only as it closes the window itself. At
// any other time its program may have queued work that ends only after a later launch, which the unmapping would block.

// RegisterWindow is Register for a window that the given peers are to map. No launch finds it by its address.
func (r *Registry) RegisterWindow(address driver.Ptr, bytes int, peers []int) (*Registration, error) {
	return r.register(&Registration{start: address, end: address + uintptr(bytes), window: true, peers: peers})
}

// Key names a window to the peers' MappingOf.
func (g *Registration) Key() int { return g.row }

// Use notes that the launch under way needs the peers to keep their mappings of a window.
func (r *Registry) Use(g *Registration) { r.name(g) }

// MappingOf returns nil unless this rank has mapped the window. Forget must follow.
func (r *Registry) MappingOf(owner, key int) *Mapping {
	found, ok := r.mappings.all.Load(mappingKey{owner, key})
	if !ok {
		return nil
	}
	m := found.(*Mapping)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.open = make(chan struct{})
	return m
}

// Mapping is a peer's registration, as this rank's kernels reach it.
type Mapping struct {
	heap  *Heap
	block *Block

	mu sync.Mutex
	// used says that a launch has had the address, and captured that a graph may still have it.
	used, captured, withdrawn bool
	// open is not nil while a window of this rank has the mapping. Forget closes it.
	open chan struct{}
	// backlog is set once the mapping is on its way out.
	backlog *backlog

	// A window's mapping may have a companion's, which has askToEnd, and ended until its owner withdraws it.
	companion *Mapping
	askToEnd  func()
	ended     chan struct{}
}

// Address is that of the registration's first byte.
func (m *Mapping) Address() driver.Ptr { return m.block.Address }

// Use reports whether a launch may have the address. The caller is the heap's Launcher, and cannot be paused until it has launched.
func (m *Mapping) Use(captured bool) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.withdrawn {
		m.used, m.captured = true, m.captured || captured
	}
	return !m.withdrawn
}

// Forget says that this rank has closed the window, and will replay no graph that has the address.
func (m *Mapping) Forget() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.open == nil {
		return
	}
	if m.companion != nil {
		m.companion.Forget()
	}
	switch {
	case m.askToEnd != nil && !m.withdrawn:
		go m.askToEnd()
	case m.backlog == nil && (m.block.unmapWaits || m.captured && m.withdrawn):
		m.backlog, m.withdrawn = m.heap.unmapWhenQuiet(m.block), true
	}
	close(m.open)
	m.open, m.captured = nil, false
	m.heap.lateToClose.Store(false)
}

// AwaitUnmap returns once an unmapping that has begun is done, or has waited long for a quiet moment.
func (m *Mapping) AwaitUnmap(ctx context.Context) {
	m.mu.Lock()
	waiting, companion := m.backlog, m.companion
	m.mu.Unlock()
	if waiting == nil {
		return
	}
	if companion != nil {
		companion.awaitCompanion(ctx)
	}
	select {
	case <-waiting.released:
	case <-time.After(time.Until(waiting.since.Add(unmapTime))):
	case <-ctx.Done():
	}
}

func (m *Mapping) withdraw(ctx context.Context) error {
	m.mu.Lock()
	m.withdrawn = true
	open := m.open
	switch {
	case m.backlog != nil:
		open = nil
	case open != nil && (m.captured || m.block.unmapWaits): // Forget unmaps it
	case !m.used && !m.block.unmapWaits:
		m.mu.Unlock()
		return m.heap.Release(m.block, m.block.kind == mapped)
	default:
		m.backlog, open = m.heap.unmapWhenQuiet(m.block), nil
	}
	if m.ended != nil {
		close(m.ended)
	}
	m.mu.Unlock()
	if open != nil && !m.heap.lateToClose.Load() {
		select {
		case <-open:
		case <-time.After(unmapTime):
			m.heap.lateToClose.Store(true)
		case <-ctx.Done():
		}
	}
	m.AwaitUnmap(ctx)
	return nil
}
