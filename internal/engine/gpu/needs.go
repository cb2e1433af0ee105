package gpu

import (
	"cmp"
	"context"
	"iter"
	"slices"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/plan"
)

// connect makes the slots that the calls use and that do not yet exist. The caller holds the lock, which is let go
// meanwhile, so that a slow peer keeps nobody from waiting for earlier calls.
func (e *Engine) connect(ctx context.Context, calls []call.Call) error {
	if err := e.checkResumed(); err != nil {
		return err
	}
	var needs []conn.Need
	for i := range calls {
		needs = e.appendNeeds(needs, &calls[i])
	}
	if needs == nil {
		return nil
	}
	e.mu.Unlock()
	err := e.table.Connect(ctx, needs)
	e.mu.Lock()
	for i := range calls {
		if c := &calls[i]; err == nil && usesProgram(c) {
			p := e.programOf(c)
			p.connected = max(p.connected, e.blocksToConnect(c))
		}
	}
	return cmp.Or(err, e.checkResumed())
}

func usesProgram(c *call.Call) bool {
	return !c.IsTransfer() && !isInline(c.Kernel) && c.Kernel != call.CopyEngines
}

// blocksToConnect knows that only relays differ between blocks.
func (e *Engine) blocksToConnect(c *call.Call) int {
	if e.table.Proxy == nil {
		return 1
	}
	return divide(e.sizes, c).blocks
}

func (e *Engine) appendNeeds(needs []conn.Need, c *call.Call) []conn.Need {
	if c.IsTransfer() {
		return e.appendTransferNeeds(needs, c)
	}
	if !usesProgram(c) {
		return needs
	}
	p, blocks, before := e.programOf(c), e.blocksToConnect(c), len(needs)
	if blocks <= p.connected {
		return needs
	}
	for need := range p.needs(blocks) {
		if !e.table.Has(need) {
			needs = append(needs, need)
		}
	}
	if len(needs) == before {
		p.connected = blocks
	}
	return needs
}

// needs yields what so many blocks use. Blocks that are fewer than the channels take several each, and a program
// that runs so has that one count of blocks.
func (p *program) needs(blocks int) iter.Seq[conn.Need] {
	return func(yield func(conn.Need) bool) {
		for i := range max(blocks, len(p.channels)) {
			for _, need := range p.channels[i%len(p.channels)] {
				if need.Block = i % blocks; !yield(need) {
					return
				}
			}
		}
	}
}

// channelNeeds returns the slots that each channel of a collective uses.
func channelNeeds(s *conn.Sizes, rank int, c *call.Call) [][]conn.Need {
	if c.Route == nil {
		return [][]conn.Need{needsAmong(0, s.Ranks, rank, conn.Collectives)}
	}
	channels := make([][]conn.Need, len(c.Route.Program.Channels))
	for i, channel := range c.Route.Program.Channels {
		channels[i] = wiresOf(channel)
	}
	if c.Route.Program.Scratch > 0 {
		channels[0] = append(channels[0], conn.Need{Use: conn.Scratch, Peer: rank})
	}
	if c.Kernel == call.Exchange && fetches(c) {
		if !c.Collective.Reduces() {
			channels[0] = nil
		}
		channels[0] = append(channels[0], needsAmong(0, s.Ranks, rank, conn.Results)...)
	}
	if runsRounds(c.Kernel) && !acrossHosts(s, c) && c.Collective.Reduces() { // for buffers that are not aligned
		channels[0] = append(channels[0], conn.Need{Use: conn.Scratch, Peer: rank})
	}
	if c.Kernel == call.TwoShot {
		count := cmp.Or(s.HostRanks, s.Ranks)
		first := rank / count * count
		channels[0] = slices.Concat(channels[0], needsAmong(first, count, rank, conn.Collectives), needsAmong(first, count, rank, conn.Results))
	}
	return channels
}

// needsAmong joins a rank both ways to the others of a run of ranks.
func needsAmong(first, count, rank int, use conn.Use) (needs []conn.Need) {
	for peer := first; peer < first+count; peer++ {
		if peer != rank {
			needs = append(needs, conn.Need{Use: use, Sends: true, Peer: peer})
		}
		if (peer == rank) == (use == conn.Results) {
			needs = append(needs, conn.Need{Use: use, Peer: peer})
		}
	}
	return needs
}

func wiresOf(channel plan.Channel) (needs []conn.Need) {
	listed := map[conn.Need]bool{}
	for _, step := range channel {
		for _, move := range step.Moves {
			for i, ref := range slices.Concat(move.From, move.To) {
				if need := (conn.Need{Use: conn.Collectives, Sends: i >= len(move.From), Peer: ref.Index}); ref.Place == plan.Wire && !listed[need] {
					needs, listed[need] = append(needs, need), true
				}
			}
		}
	}
	return needs
}

// appendTransferNeeds knows that a peer's blocks are connected from the first on.
func (e *Engine) appendTransferNeeds(needs []conn.Need, c *call.Call) []conn.Need {
	need := conn.Need{Use: conn.Transfers, Sends: c.Collective == plan.Send, Peer: int(c.Root)}
	if need.Peer == e.rank {
		return needs
	}
	blocks, _ := e.divideTransfer(c)
	for need.Block = blocks - 1; need.Block >= 0 && !e.table.Has(need); need.Block-- {
		needs = append(needs, need)
	}
	return needs
}

// TransportsOf returns those over which a call exchanges data.
func (e *Engine) TransportsOf(c *call.Call) (set conn.TransportSet) {
	switch {
	case c.IsTransfer():
		set[e.table.To(int(c.Root))] = int(c.Root) != e.rank
	case isInline(c.Kernel) || c.Kernel == call.Exchange || c.Kernel == call.CopyEngines:
		for peer := range e.sizes.Ranks {
			set[e.table.To(peer)] = set[e.table.To(peer)] || peer != e.rank
		}
	default:
		e.mu.Lock()
		defer e.mu.Unlock()
		set = e.programOf(c).transports
	}
	return set
}
