package rdma

import (
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
)

// registrations is the memory of an end's spans. Only whoever may call the network registers it.
type registrations struct {
	// due says that some registration is wanted or unwanted.
	due      atomic.Bool
	mu       sync.Mutex
	byMemory map[*backend.Exposed]*registration
}

type registration struct {
	region             adapter.Region
	refusal            error
	answered, unwanted bool
}

func (o *outbox) Register(m *backend.Exposed) (bool, error) { return o.t.register(o, m) }
func (in *inbox) Register(m *backend.Exposed) (bool, error) { return in.t.register(in, m) }
func (o *outbox) Deregister(m *backend.Exposed) bool        { return o.t.deregister(o, m) }
func (in *inbox) Deregister(m *backend.Exposed) bool        { return in.t.deregister(in, m) }

func (t *Transport) register(q queue, m *backend.Exposed) (answered bool, refusal error) {
	all := &q.base().exposed
	all.mu.Lock()
	defer all.mu.Unlock()
	if r := all.byMemory[m]; r != nil {
		return r.answered, r.refusal
	}
	if all.byMemory == nil {
		all.byMemory = map[*backend.Exposed]*registration{}
	}
	all.byMemory[m] = new(registration)
	all.due.Store(true)
	t.prod(q)
	return false, nil
}

func (t *Transport) deregister(q queue, m *backend.Exposed) (done bool) {
	all := &q.base().exposed
	all.mu.Lock()
	defer all.mu.Unlock()
	r := all.byMemory[m]
	if r == nil || !r.answered || r.refusal != nil {
		delete(all.byMemory, m)
		return true
	}
	r.unwanted = true
	all.due.Store(true)
	t.prod(q)
	return false
}

// hasChores and doChores are called under the transport's mu. Even a broken end has memory to give back.
func (e *end) hasChores() bool { return e.registered && e.exposed.due.Load() }

func (e *end) doChores() (moved bool) {
	if !e.hasChores() {
		return false
	}
	all := &e.exposed
	all.mu.Lock()
	defer all.mu.Unlock()
	all.due.Store(false)
	for m, r := range all.byMemory {
		switch {
		case r.unwanted:
			delete(all.byMemory, m)
			e.abandonFramesIn(m)
			e.check(e.conn.Deregister(r.region))
		case !r.answered:
			r.region, r.refusal = e.conn.Register(m.Memory)
			r.answered = true
		}
	}
	return true
}

// abandonFramesIn ends a connection whose peer has left requests open on the memory. A plugin might touch it in any later
// call.
func (e *end) abandonFramesIn(m *backend.Exposed) {
	slots := e.slots.Load()
	for message := e.done; message != e.posted; message++ {
		if message%2 == 1 && slots.Span(message/2).In == m {
			e.broken.Store(true)
		}
	}
}

// regionOf returns the region of a frame's data, and whether it needs a flush.
func (e *end) regionOf(slots *backend.Slots, number uint32) (_ adapter.Region, needsFlush bool) {
	if slots.Spans == nil {
		return e.regions[1], slots.NeedsFlush
	}
	m := slots.Span(number).In
	e.exposed.mu.Lock()
	defer e.exposed.mu.Unlock()
	if r := e.exposed.byMemory[m]; r != nil {
		return r.region, m.NeedsFlush
	}
	e.broken.Store(true) // the frame was abandoned when its peer had left
	return 0, false
}
