package host

import (
	"context"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
)

// shortRun is the fused form of a dda-flat all-reduce or barrier that fits one message. Setting up a
// task would take as long as the exchange. It sends what the plan sends, so each rank decides alone,
// and a rank that has to wait long carries on as a task.
type shortRun struct {
	message transport.Message
	sources []unsafe.Pointer
	target  [1]unsafe.Pointer
	reading lastReading
}

const shortPolls = 256

func (e *Engine) isShort(c *call.Call) bool {
	return c.Algorithm == plan.DDAFlat && (c.Collective == plan.AllReduce || c.Collective == plan.Barrier) &&
		c.Protocol == plan.Simple && c.Form == 0 && c.Src.Bytes <= e.PieceBytes[plan.Simple] &&
		e.direct != nil && len(e.active) == 0 && e.Monitor.Err() == nil
}

// runShort is entered with the lock and releases it.
func (e *Engine) runShort(ctx context.Context, c *call.Call) error {
	for _, link := range e.direct {
		if link != nil && !link.InFlightAtMost(plan.Depth-1) {
			return e.await(ctx, e.submit(ctx, c))
		}
	}
	s, bytes := &e.short, c.Src.Bytes
	var signature uint64
	shape, src := c.Pack(), at(&c.Src, 0, bytes)
	if e.calls[0]++; health.Checked {
		signature = shape.Signature(e.calls[0])
	}
	s.message.Signature, s.message.Bytes, s.message.Protocol = signature+uint64(bytes), bytes, plan.Simple
	for peer, link := range e.direct {
		if link != nil {
			link.Send(&s.message, src)
			e.traffic[peer] += uint64(bytes)
		}
	}
	e.recordShort(shape, signature) // while the messages are on their way
	if !e.gatherShort(bytes) {
		t := e.enqueue(ctx, c, signature)
		t.plan.cursors[0].pass = 1 // the plan's first pass only sends
		return e.await(ctx, t)
	}

	s.sources[e.Rank], s.target[0] = src, at(&c.Dst, 0, bytes)
	reduce.KernelFor(c.Type, c.Op).Run(s.target[:], s.sources, bytes, c.Divisor(e.Size))
	s.sources[e.Rank], s.target[0] = nil, nil
	for _, link := range e.direct {
		if link != nil {
			link.Release()
		}
	}
	e.finish(nil)
	return nil
}

// gatherShort reports whether every peer's message came soon, and was the expected one.
func (e *Engine) gatherShort(bytes int) bool {
	polls := shortPolls
	if e.Crowded {
		polls = 1
	}
	for peer, link := range e.direct {
		if link == nil {
			continue
		}
		link.Prefetch(bytes)
		for {
			data, _ := link.Receive(&e.short.message) // the task will meet an error again
			if e.short.sources[peer] = data; data != nil {
				break
			}
			if polls--; polls == 0 {
				return false
			}
		}
	}
	return true
}
