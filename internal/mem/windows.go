package mem

import (
	"context"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/device/driver"
)

// A window is a registration whose peers keep its address themselves, because it is their calls that write or read it.
// Its owner may withdraw it at any time. A peer then stops using it, and unmaps it once no queued launch can.

// RegisterWindow is Register for a window that the given peers are to map. No launch finds it by its address.
func (r *Registry) RegisterWindow(address driver.Ptr, bytes int, peers []int) (*Registration, error) {
	return r.register(&Registration{start: address, end: address + uintptr(bytes), window: true, peers: peers})
}

// Key names a window to the peers' MappingOf.
func (g *Registration) Key() int { return g.row }

// Use notes that the launch under way needs the peers to keep their mappings of a window.
func (r *Registry) Use(g *Registration) { r.name(g) }

// MappingOf returns nil unless this rank has mapped the window.
func (r *Registry) MappingOf(owner, key int) *Mapping {
	found, _ := r.mappings.all.Load(mappingKey{owner, key})
	m, _ := found.(*Mapping)
	return m
}

// Mapping is a peer's registration, as this rank's kernels reach it.
type Mapping struct {
	heap  *Heap
	block *Block

	mu sync.Mutex
	// used says that a launch has had the address, and captured that a graph may still have it.
	used, captured, withdrawn bool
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

// Forget says that no graph which has the address will be replayed again.
func (m *Mapping) Forget() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.captured && m.withdrawn {
		m.heap.unmapWhenQuiet(m.block)
	}
	m.captured = false
}

func (m *Mapping) withdraw(ctx context.Context) error {
	m.mu.Lock()
	m.withdrawn = true
	used, captured := m.used, m.captured
	m.mu.Unlock()
	switch {
	case captured:
		return nil
	case !used && !m.block.unmapWaits:
		return m.heap.Release(m.block, m.block.kind == mapped)
	}
	waiting := m.heap.unmapWhenQuiet(m.block)
	select {
	case <-waiting.released:
	case <-time.After(time.Until(waiting.since.Add(unmapTime))):
	case <-ctx.Done():
	}
	return nil
}
