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
	"github.com/shoal/shoal/internal/transport/shm"
)

// shortRun is the fused form of a dda-flat collective whose parts fit one message. Setting up a
// task would take as long as the exchange. It sends what the plan sends, so each rank decides alone,
// and a rank that has to wait long carries on as a task.
type shortRun struct {
	// peers starts after this rank, so that ranks do not all turn to the same one.
	peers []shortPeer
	// sameCPUFirst is the order to wait in: spinning pays only once no rank on this processor is missing.
	sameCPUFirst []shortPeer
	transport    *shm.Transport
	sources      []unsafe.Pointer // by rank
	targets      []unsafe.Pointer // empty between calls
	reading      lastReading
	// known holds calls by their requests, and once is for a call that has none.
	known [1 << preparedBits]prepared
	once  prepared
}

type shortPeer struct {
	rank int
	link *shm.Link
	// spins is how many polls to spend on the peer: none if it may need this processor.
	spins int
}

const (
	shortPolls = 4096
	// shortYields is how often an oversubscribed rank lets other processes run before its call becomes a task.
	shortYields = 4
	// Each look at a full queue takes a line from the receiver, so a sender rests for a few polls' time between them.
	restingPolls = 16
	roomPolls    = 512
	// A root that many ranks send to works off its backlog slowly, and would pay for each one's look in every call.
	restPerSender = 128
	leastRests    = 4
	// eagerBytes is how much of a message to ask for as soon as it has arrived.
	eagerBytes = 1 << 10
)

func (s *shortRun) init(e *Engine) {
	s.sources, s.transport = make([]unsafe.Pointer, e.Size), e.Transport.(*shm.Transport)
	for i := 1; i < e.Size; i++ {
		p := shortPeer{rank: (e.Rank + i) % e.Size, spins: shortPolls}
		if p.link = e.direct[p.rank]; e.Oversubscribed && e.SharesCPU[p.rank] {
			p.spins = 0
		}
		s.peers = append(s.peers, p)
	}
	s.sameCPUFirst = slices.Clone(s.peers)
	slices.SortStableFunc(s.sameCPUFirst, func(a, b shortPeer) int { return a.spins - b.spins })
}

func (e *Engine) isShort(c *call.Call) bool {
	if e.direct == nil || len(e.active) > 0 || e.Monitor.Err() != nil {
		return false
	}
	if c.Algorithm == plan.DDATree {
		return e.canMulticast(c)
	}
	return c.Algorithm == plan.DDAFlat && !c.IsTransfer() && c.Protocol == plan.Simple && c.Form == 0 && c.Epilogue == 0 &&
		c.PartBytes() <= e.SliceBytes[plan.Simple]
}

// Repeat makes a short call that Run has seen before under the same request, and reports whether it could.
func (e *Engine) Repeat(ctx context.Context, r Request, dst, src unsafe.Pointer) (bool, error) {
	p := &e.short.known[r.index()]
	e.mu.Lock()
	if p.request == r && p.allows(dst, src) && len(e.active) == 0 && e.Monitor.Err() == nil {
		if t := e.runShort(ctx, p, dst, src); t != nil {
			return true, e.Wait(ctx, t)
		}
		return true, nil
	}
	e.mu.Unlock()
	return false, nil
}

// runShort is entered with the lock and releases it. It returns a task if the call has not ended.
func (e *Engine) runShort(ctx context.Context, p *prepared, dst, src unsafe.Pointer) *Task {
	if p.multicast.steps > 0 {
		return e.multicastShort(ctx, p, dst, src)
	}
	s, bytes := &e.short, p.bytes
	for i := range p.to {
		if link := p.to[i].link; !link.HasRoom(p.slots) && !e.awaitRoom(p, link) {
			c := p.call(dst, src)
			return e.release(e.submit(ctx, &c))
		}
	}
	own := e.numberShort(p)
	signature := e.seal(own)
	for i := range p.to {
		peer := &p.to[i]
		if p.mutual {
			peer.link.UseSpare()
		}
		peer.link.Fill(p.slots, unsafe.Add(src, peer.rank*p.srcStride), bytes)
		peer.link.Post(signature + uint64(bytes))
		e.traffic[peer.rank] += uint64(bytes)
	}

	// This much is done while the messages are on their way.
	kept := unsafe.Add(src, e.Rank*p.srcStride)
	if to := unsafe.Add(dst, e.Rank*p.dstStride); p.keepsOwn && to != kept {
		reduce.Copy(to, kept, bytes)
	}
	e.recordShort(p.shape, bytes, own)
	for i := range p.to {
		if link := p.to[i].link; p.slots.Backlog() {
			link.PrepareSend(p.slots, bytes)
		} else if !p.oneWay {
			link.PrepareHeader()
		}
	}

	if len(p.from) > 0 && !e.awaitMessages(p, signature+uint64(bytes)) {
		return e.carryOn(ctx, p, dst, src, signature)
	}
	if p.kernel != nil {
		for i := 0; p.mutual && i < len(p.from); i++ {
			s.targets = claim(p.from[i].link, s.sources[p.from[i].rank], bytes, s.targets)
		}
		s.reduce(e.Rank, p.kernel, dst, kept, bytes, p.divisor)
	}
	for i := range p.from {
		peer := &p.from[i]
		if p.kernel == nil {
			copyOut(peer.link, unsafe.Add(dst, peer.rank*p.dstStride), s.sources[peer.rank], bytes)
		}
		peer.link.Drop()
	}
	return e.endShort(p)
}

// numberShort counts a collective and returns its signature.
func (e *Engine) numberShort(p *prepared) uint64 {
	if e.calls[0]++; health.Checked {
		return p.hash + e.calls[0]*call.NumberStride
	}
	return 0
}

// reduce combines the peers' sources with this rank's own, into dst and any targets. It keeps none of the buffers alive.
func (s *shortRun) reduce(rank int, kernel *reduce.Kernel, dst, own unsafe.Pointer, bytes, divisor int) {
	s.sources[rank], s.targets = own, append(s.targets, dst)
	kernel.Run(s.targets, s.sources, bytes, divisor)
	s.sources[rank], s.targets[len(s.targets)-1] = nil, nil
	s.targets = s.targets[:0]
}

// endShort releases the lock.
func (e *Engine) endShort(p *prepared) *Task {
	e.short.wake(p)
	e.wakeWaiters()
	e.mu.Unlock()
	return nil
}

func (s *shortRun) wake(p *prepared) {
	s.transport.Fence()
	for i := range p.partners {
		p.partners[i].link.Wake()
	}
}

// carryOn makes a task of a call that has sent its messages.
func (e *Engine) carryOn(ctx context.Context, p *prepared, dst, src unsafe.Pointer, signature uint64) *Task {
	e.short.wake(p)
	c := p.call(dst, src)
	t := e.enqueue(ctx, &c, signature)
	if len(p.to) > 0 {
		t.plan.cursors[0].pass = 1 // the plan's first pass has been made
	}
	return e.release(t)
}

// awaitRoom reports whether a queue soon had room.
func (e *Engine) awaitRoom(p *prepared, link *shm.Link) bool {
	rest := restingPolls
	if len(p.to) == 1 && p.slots.Backlog() {
		rest = min(rest+(e.Size-2)*restPerSender, roomPolls)
	}
	for polls, yields := 0, 0; !link.HasRoom(p.slots); polls += rest {
		if polls < max(roomPolls, leastRests*rest) && !e.Oversubscribed {
			memory.Pause(rest)
		} else if !e.giveWay(p, &yields) {
			return false
		}
	}
	return true
}

// awaitMessages reports whether every peer's message came soon, and was the expected one.
func (e *Engine) awaitMessages(p *prepared, signature uint64) bool {
	yields := 0
	fetchHeaders(p.from[1:])
	for i := range p.from {
		peer := &p.from[i]
		link, spins := peer.link, peer.spins
		if link.Arrived() {
			if p.oneWay {
				link.PrepareReceive(p.slots, p.bytes)
			}
		} else if e.Oversubscribed && p.oneWay {
			spins = 0 // other ranks of this processor may have a backlog to work on
		}
		for ; !link.Arrived(); spins-- {
			if spins <= 0 && !e.giveWay(p, &yields) {
				return false
			}
			fetchHeaders(p.from[i+1:])
			spins -= len(p.from) - i - 1
		}
		if got := link.Open(); health.Checked && got != signature {
			return false // the task will meet it again
		}
		data := link.Incoming(p.slots)
		if e.short.sources[peer.rank] = data; !p.slots.Inline() {
			fetch(link, data, p.bytes)
		}
	}
	return true
}

// fetchHeaders polls the peers that come later, so that the cache misses of their headers overlap with the first one's.
func fetchHeaders(peers []shortPeer) {
	for i := range peers {
		peers[i].link.Arrived()
	}
}

// giveWay lets another rank's process run, unless it is time to carry on as a task.
func (e *Engine) giveWay(p *prepared, yields *int) bool {
	if *yields++; !e.Oversubscribed || e.SharedProcess || *yields > shortYields {
		return false
	}
	e.short.wake(p)
	yieldThread()
	return true
}
