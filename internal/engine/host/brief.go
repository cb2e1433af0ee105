package host

// A send or a receive of one message in shared memory needs no task if it can end at once, or nearly so.

import (
	"context"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
	"github.com/shoal/shoal/internal/transport/shm"
)

// SubmitAll queues the calls of a group. They advance whenever any goroutine waits on this engine, and by themselves after
// Detach. It hands their tasks to keep, and each must be passed to Wait once. A call that ends at once may have none.
// If the caller waits next, the last receives get a few microseconds to end here.
func (e *Engine) SubmitAll(ctx context.Context, calls []call.Call, waits bool, keep func(*Task)) (ended bool) {
	e.mu.Lock()
	// While a receive spins, no later call can send what its peer may be waiting for. So only the last receives may.
	firstToSpin := len(calls)
	for waits && firstToSpin > 0 && calls[firstToSpin-1].Collective == plan.Recv {
		firstToSpin--
	}
	ended = true
	for i := range calls {
		c := &calls[i]
		if !e.transferBriefly(c, i >= firstToSpin) {
			t := e.submit(ctx, c)
			ended = ended && t.done
			keep(t)
		}
	}
	e.release(nil)
	return ended
}

// transferBriefly reports whether the call was such a send or receive, and has been made.
func (e *Engine) transferBriefly(c *call.Call, maySpin bool) bool {
	bytes, peer := c.PartBytes(), int(c.Root)
	if !c.IsTransfer() || c.Form != 0 || e.direct == nil || peer == e.Rank || bytes > e.SliceBytes[plan.Simple] ||
		len(e.active) > 0 || e.Monitor.Err() != nil {
		return false
	}
	link, signature := e.short.transport.Link(peer, transferChannel).(*shm.Link), call.TransferSignature(c.Type, bytes)
	slots := link.SlotsFor(&transport.Message{Bytes: bytes, Protocol: plan.Simple})
	if c.Collective == plan.Send {
		if !link.HasRoom(slots) {
			return false
		}
		link.Fill(slots, c.Src.Host, bytes)
		link.Post(signature)
		link.PrepareHeader()
		e.traffic[peer] += uint64(bytes)
	} else {
		for polls := 0; !link.Arrived(); polls++ {
			if !maySpin || e.Oversubscribed || polls == shortPolls {
				return false
			}
		}
		if got := link.Open(); health.Checked && got != signature {
			return false // the task will meet it again
		}
		reduce.Copy(c.Dst.Host, link.Incoming(slots), bytes)
		link.Drop()
	}
	e.recordBrief(&c.Shape)
	e.short.transport.Fence()
	link.Wake()
	return true
}
