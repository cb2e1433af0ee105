package bootstrap

import (
	"context"
	"net"
	"slices"
	"sync"
)

// inbox holds connections that peers have dialled until this rank asks for them.
type inbox struct {
	mu      sync.Mutex
	waiting []delivery
	arrived chan struct{} // closed at the next put, if anyone waits
}

type delivery struct {
	request request
	conn    net.Conn
}

func (b *inbox) put(r request, conn net.Conn) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.waiting = append(b.waiting, delivery{r, conn})
	if b.arrived != nil {
		close(b.arrived)
		b.arrived = nil
	}
}

// anyRank in a request matches every sender.
const anyRank = -1

// AcceptAny is Accept from whichever peer dials the tag. It returns nil if ctx ends first.
func (g *Group) AcceptAny(ctx context.Context, tag uint64) net.Conn {
	return g.inbox.take(ctx, request{why: forData, from: anyRank, tag: tag})
}

func (d delivery) answers(r request) bool {
	if r.from == anyRank {
		r.from = d.request.from
	}
	return d.request == r
}

// take returns nil if ctx ends first.
func (b *inbox) take(ctx context.Context, r request) net.Conn {
	b.mu.Lock()
	defer b.mu.Unlock()
	for {
		if i := slices.IndexFunc(b.waiting, func(d delivery) bool { return d.answers(r) }); i >= 0 {
			conn := b.waiting[i].conn
			b.waiting = slices.Delete(b.waiting, i, i+1)
			return conn
		}
		if ctx.Err() != nil {
			return nil
		}
		if b.arrived == nil {
			b.arrived = make(chan struct{})
		}
		arrived := b.arrived
		b.mu.Unlock()
		select {
		case <-arrived:
		case <-ctx.Done():
		}
		b.mu.Lock()
	}
}

func (b *inbox) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, d := range b.waiting {
		_ = d.conn.Close()
	}
	b.waiting = nil
}
