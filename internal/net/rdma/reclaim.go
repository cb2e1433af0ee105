package rdma

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/net/backend"
)

// reclaimed is what a transport remembers of the ends that it has halted.
type reclaimed struct {
	// notes keeps a note from being heeded during Halt. It guards channels, and is taken before the other locks.
	notes    sync.Mutex
	channels int
	// generation counts the calls of Halt, so that a late note about an end is not taken for one about its successor.
	generation atomic.Uint32
	// The tables' lock guards the rest. sent and taken have the numbers at which the successors start.
	halted      []queue
	sent, taken map[key]uint32
	// closing takes the result of disconnecting, which only the pump may do.
	closing chan error
}

func firstOf(counts map[key]uint32, k key) uint32 {
	if count, known := counts[k]; known {
		return count
	}
	return backend.FirstCount()
}

// Halt implements backend.Reclaimer.
func (t *Transport) Halt(channels int) {
	r := &t.reclaimed
	r.notes.Lock()
	defer r.notes.Unlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.tables.Lock()
	defer t.tables.Unlock()
	if r.channels = channels; r.generation.Add(1) == 1 {
		r.sent, r.taken = map[key]uint32{}, map[key]uint32{}
	}
	ends := func(q queue) bool { return q.base().channel < channels }
	for _, q := range t.all {
		if !ends(q) {
			continue
		}
		switch q := q.(type) {
		case *outbox:
			r.sent[q.key] = q.queued.Load()
		case *inbox:
			r.taken[q.key] = q.taken
		}
		q.base().broken.Store(true)
		r.halted = append(r.halted, q)
	}
	t.all, t.attached = slices.DeleteFunc(slices.Clone(t.all), ends), slices.DeleteFunc(t.attached, ends)
	maps.DeleteFunc(t.outboxes, func(_ key, o *outbox) bool { return ends(o) })
	maps.DeleteFunc(t.inboxes, func(_ key, in *inbox) bool { return ends(in) })
}

// Disconnect implements backend.Reclaimer.
func (t *Transport) Disconnect(ctx context.Context) error {
	closed := make(chan error, 1)
	t.tables.Lock()
	t.reclaimed.closing = closed
	t.tables.Unlock()
	t.stir()
	t.Poller.Interrupt()
	select {
	case err := <-closed:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// closeHalted is for the pump, under mu.
func (t *Transport) closeHalted() (err error) {
	t.tables.Lock()
	halted := t.reclaimed.halted
	t.reclaimed.halted = nil
	t.tables.Unlock()
	for _, q := range halted {
		err = errors.Join(err, q.base().disconnect(), q.base().free())
	}
	return err
}
