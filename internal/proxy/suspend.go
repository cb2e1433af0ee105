package proxy

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/net/backend"
)

// slotMemory lists the blocks in which the slots of routes lie.
type slotMemory struct {
	mu sync.Mutex
	// own includes what the rank holds for a sender on its rail, and mapped is what other ranks hold for it.
	own, mapped []*mem.Block
}

func (m *slotMemory) list(blocks *[]*mem.Block, block *mem.Block) {
	m.mu.Lock()
	defer m.mu.Unlock()
	*blocks = append(*blocks, block)
}

// SlotBytes returns the length of the rank's own memory that Disconnect would give up.
func (p *Proxy) SlotBytes() (bytes int) {
	p.memory.mu.Lock()
	defer p.memory.mu.Unlock()
	for _, block := range p.memory.own {
		bytes += block.Bytes
	}
	return bytes
}

// Halt stops serving the routes, which lie on so many channels. All kernels of all ranks must have ended, and have
// received all that was sent.
func (p *Proxy) Halt(ctx context.Context, channels int) error {
	for slices.ContainsFunc(*p.relays.Load(), (*relay).busy) {
		if err := ctx.Err(); err != nil {
			return err
		}
		p.Rouse()
		time.Sleep(time.Millisecond)
	}
	if reclaimer, is := p.Network.Queues.(backend.Reclaimer); is {
		reclaimer.Halt(channels)
	}
	return nil
}

func (r *relay) busy() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.due()
}

// Disconnect follows every rank's Halt, and returns the memory of the slots. Each route may then be given to Connect again.
func (p *Proxy) Disconnect(ctx context.Context) (own, mapped []*mem.Block, err error) {
	if reclaimer, is := p.Network.Queues.(backend.Reclaimer); is {
		p.Rouse()
		if err := reclaimer.Disconnect(ctx); err != nil {
			return nil, nil, err
		}
	}
	m := &p.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	own, mapped, m.own, m.mapped, p.rationed = m.own, m.mapped, nil, nil, 0
	return own, mapped, nil
}

// moved gives other slots to an outbox or an inbox from before Disconnect, if that can go on.
func moved(box any, slots backend.Slots) bool {
	movable, is := box.(backend.Movable)
	if is {
		movable.Move(slots)
	}
	return is
}
