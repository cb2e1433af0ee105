package host

import (
	"context"
	"slices"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
	"github.com/shoal/shoal/internal/transport/shm"
)

// shortRun is the fused form of a dda-flat collective whose parts fit one message. Setting up a
// task would take as long as the exchange. It sends what the plan sends, so each rank decides alone,
// and a rank that has to wait long carries on as a task.
type shortRun struct {
	// peers starts after this rank, so that ranks do not all turn to the same one.
	peers []shortPeer
	// rivalsFirst is the order to wait in: spinning pays only once no rank on this processor is missing.
	rivalsFirst []shortPeer
	message     transport.Message
	sources     []unsafe.Pointer // by rank
	target      [1]unsafe.Pointer
	reading     lastReading
}

type shortPeer struct {
	rank int
	link *shm.Link
	// patience is how many polls to spend on the peer: none if it may need this processor.
	patience int
}

const (
	shortPolls = 512
	// shortYields is how often a crowded rank lets other processes run before its call becomes a task.
	shortYields = 4
	// Each look at a full queue takes a line from the receiver, so a sender rests for a few polls' time between them.
	restingPolls = 16
)

func (s *shortRun) init(e *Engine) {
	s.sources = make([]unsafe.Pointer, e.Size)
	for i := 1; i < e.Size; i++ {
		p := shortPeer{rank: (e.Rank + i) % e.Size, patience: shortPolls}
		if p.link = e.direct[p.rank]; e.Crowded && e.Rivals[p.rank] {
			p.patience = 0
		}
		s.peers = append(s.peers, p)
	}
	s.rivalsFirst = slices.Clone(s.peers)
	slices.SortStableFunc(s.rivalsFirst, func(a, b shortPeer) int { return a.patience - b.patience })
}

func (e *Engine) isShort(c *call.Call) bool {
	return c.Algorithm == plan.DDAFlat && !c.IsTransfer() && c.Protocol == plan.Simple && c.Form == 0 &&
		c.PartBytes() <= e.PieceBytes[plan.Simple] && e.direct != nil && len(e.active) == 0 && e.Monitor.Err() == nil
}

// partners returns the peers that a call sends to, and those that it receives from.
func (e *Engine) partners(c *call.Call) (to, from []shortPeer) {
	peers := e.short.peers
	if !c.Collective.Rooted() {
		return peers, e.short.rivalsFirst
	}
	sends := c.Collective == plan.Broadcast || c.Collective == plan.Scatter
	if after := int(c.Root) - e.Rank; after != 0 {
		if after < 0 {
			after += e.Size
		}
		peers, sends = peers[after-1:after], !sends
	}
	if sends {
		return peers, nil
	}
	return nil, peers
}

// partFor returns a rank's part of a buffer, or all of a buffer that has only one.
func partFor(rank int, buffer *call.Region, bytes int) unsafe.Pointer {
	if buffer.Bytes == bytes {
		return at(buffer, 0, bytes)
	}
	return at(buffer, rank*bytes, bytes)
}

// runShort is entered with the lock and releases it.
func (e *Engine) runShort(ctx context.Context, c *call.Call) error {
	s, bytes := &e.short, c.PartBytes()
	to, from := e.partners(c)
	s.message.Bytes, s.message.Protocol, s.message.OneWay = bytes, plan.Simple, c.Collective.Rooted()
	if !e.awaitRoom(to) {
		return e.await(ctx, e.submit(ctx, c))
	}
	var signature uint64
	shape := c.Pack()
	if e.calls[0]++; health.Checked {
		signature = shape.Signature(e.calls[0])
	}
	s.message.Signature = signature + uint64(bytes)
	for _, p := range to {
		p.link.Send(&s.message, partFor(p.rank, &c.Src, bytes))
		e.traffic[p.rank] += uint64(bytes)
	}

	// This much is done while the messages are on their way.
	e.recordShort(shape, signature)
	reduces := c.Collective.Reduces()
	if !reduces && c.Src.Bytes > 0 && c.Dst.Bytes > 0 {
		if dst, src := partFor(e.Rank, &c.Dst, bytes), partFor(e.Rank, &c.Src, bytes); dst != src {
			reduce.Copy(dst, src, bytes)
		}
	}
	for _, p := range to {
		p.link.PrepareSend(&s.message)
	}

	if !e.awaitMessages(from) {
		t := e.enqueue(ctx, c, signature)
		if len(to) > 0 {
			t.plan.cursors[0].pass = 1 // the plan's first pass has been made
		}
		return e.await(ctx, t)
	}
	if reduces && len(from) > 0 {
		s.sources[e.Rank], s.target[0] = partFor(e.Rank, &c.Src, bytes), at(&c.Dst, 0, bytes)
		reduce.KernelFor(c.Type, c.Op).Run(s.target[:], s.sources, bytes, c.Divisor(e.Size))
		s.sources[e.Rank], s.target[0] = nil, nil
	}
	for _, p := range from {
		if !reduces {
			reduce.Copy(partFor(p.rank, &c.Dst, bytes), s.sources[p.rank], bytes)
		}
		p.link.Release()
	}
	e.finish(nil)
	return nil
}

// awaitRoom reports whether every queue soon had room for the message.
func (e *Engine) awaitRoom(to []shortPeer) bool {
	yields := 0
	for _, p := range to {
		for polls := 0; !p.link.HasRoom(&e.short.message); polls += restingPolls {
			if polls < shortPolls && !e.Crowded {
				memory.Pause(restingPolls)
			} else if !e.giveWay(&yields) {
				return false
			}
		}
	}
	return true
}

// awaitMessages reports whether every peer's message came soon, and was the expected one.
func (e *Engine) awaitMessages(from []shortPeer) bool {
	s, yields := &e.short, 0
	// In a one-way call, other ranks of this processor may have a backlog to work on.
	spins := !e.Crowded || !s.message.OneWay
	for _, p := range from {
		for polls := 0; ; polls++ {
			data, _ := p.link.Receive(&s.message) // the task will meet an error again
			if s.sources[p.rank] = data; data != nil {
				if polls == 0 && s.message.OneWay {
					p.link.PrepareReceive(&s.message)
				}
				break
			}
			if (!spins || polls >= p.patience) && !e.giveWay(&yields) {
				return false
			}
		}
	}
	return true
}

// giveWay lets another rank's process run, unless it is time to carry on as a task.
func (e *Engine) giveWay(yields *int) bool {
	if *yields++; !e.Crowded || e.SharedProcess || *yields > shortYields {
		return false
	}
	e.Transport.Flush()
	yieldThread()
	return true
}
