package mem

import (
	"context"
	"time"

	"github.com/shoal/shoal/internal/device/driver"
)

// A companion is the registration that gives collectives direct access to a window's memory. A peer must unmap it when
// it unmaps the window (see windows.go), but may not while the owner's launches can still name it. So the first peer to
// close the window asks the owner to end the companion, which the owner does with no call by its program.

// RegisterCompanion is Register for the memory of an open window. await is as for Deregister.
func (r *Registry) RegisterCompanion(address driver.Ptr, bytes int, await func(context.Context, driver.Event) error) (*Registration, error) {
	g := &Registration{start: address, end: address + uintptr(bytes), await: await}
	if window := r.find(func(w *Registration) bool { return w.window && w.start == g.start && w.end == g.end }); window != nil {
		g.companionOf = &window.row
	}
	return r.register(g)
}

func (r *Registry) find(matches func(*Registration) bool) *Registration {
	r.mu.Lock()
	defer r.mu.Unlock()
	for g := range r.all {
		if matches(g) {
			return g
		}
	}
	return nil
}

// endCompanion serves a peer that has closed the window.
func (r *Registry) endCompanion(ctx context.Context, window int) error {
	g := r.find(func(g *Registration) bool { return g.companionOf != nil && *g.companionOf == window })
	if g == nil {
		return nil
	}
	return r.Release(ctx, g, g.await)
}

// tie makes the mapping of a companion stay for as long as this rank has the window open.
func (m *Mapping) tie(companion *Mapping, askToEnd func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.open != nil && companion.block.unmapWaits {
		companion.open, companion.askToEnd, companion.ended = make(chan struct{}), askToEnd, make(chan struct{})
		m.companion = companion
	}
}

// awaitCompanion returns once the owner has ended the companion and this rank has unmapped it, or has waited long.
func (m *Mapping) awaitCompanion(ctx context.Context) {
	select {
	case <-m.ended:
		m.AwaitUnmap(ctx)
	case <-time.After(unmapTime):
	case <-ctx.Done():
	}
}
