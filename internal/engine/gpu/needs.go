package gpu

import (
	"context"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/plan"
)

// connect makes the slots that the calls use and that do not yet exist. The caller holds the lock, which is let go
// meanwhile, so that a slow peer keeps nobody from waiting for earlier calls.
func (e *Engine) connect(ctx context.Context, calls []call.Call) error {
	var needs []conn.Need
	for i := range calls {
		needs = e.appendNeeds(needs, &calls[i])
	}
	if needs == nil {
		return nil
	}
	e.mu.Unlock()
	defer e.mu.Lock()
	return e.table.Connect(ctx, needs)
}

func (e *Engine) appendNeeds(needs []conn.Need, c *call.Call) []conn.Need {
	others, self := e.table.Others(), conn.Only(e.rank)
	switch {
	case isInline(c.Kernel):
		return needs
	case c.IsTransfer():
		return e.appendTransferNeeds(needs, c)
	case c.Kernel == call.TwoShot:
		needs = e.table.Lacking(needs, conn.Need{Use: conn.Results, Send: others, Receive: self})
	case c.Route != nil && c.Route.Program.Scratch > 0:
		needs = e.table.Lacking(needs, conn.Need{Use: conn.Scratch, Receive: self})
	}
	channels := []channelPeers{{others, others}}
	if c.Route != nil {
		channels = compiled(c.Route).channels
	}
	// Only relays differ between blocks.
	blocks := 1
	if e.table.Proxy != nil {
		blocks = divide(e.sizes, c).blocks
	}
	for block := range blocks {
		need := conn.Need{Use: conn.Collectives, Block: block}
		for i := block % len(channels); i < len(channels); i += blocks {
			need.Send, need.Receive = need.Send|channels[i].send, need.Receive|channels[i].receive
		}
		needs = e.table.Lacking(needs, need)
	}
	return needs
}

func (e *Engine) appendTransferNeeds(needs []conn.Need, c *call.Call) []conn.Need {
	peer := int(c.Root)
	if peer == e.rank {
		return needs
	}
	need := conn.Need{Use: conn.Transfers, Send: conn.Only(peer)}
	if c.Collective == plan.Recv {
		need.Send, need.Receive = 0, need.Send
	}
	blocks, _ := divideTransfer(e.sizes.Transfers[e.table.To(peer)], c.PartBytes())
	for need.Block = range blocks {
		needs = e.table.Lacking(needs, need)
	}
	return needs
}

// PeersOf returns the ranks with which a call exchanges data.
func (e *Engine) PeersOf(c *call.Call) (peers conn.Peers) {
	switch {
	case c.IsTransfer():
		return conn.Only(int(c.Root)) & e.table.Others()
	case c.Kernel != call.Interpreter:
		return e.table.Others()
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, channel := range compiled(c.Route).channels {
		peers |= channel.send | channel.receive
	}
	return peers
}
