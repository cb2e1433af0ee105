package host

import (
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
	"github.com/shoal/shoal/internal/transport/shm"
)

// exchangeRun is the fused form of the dda-tree all-reduce in shared memory.
//
// A rank offers each peer a piece of that peer's slice. The owner writes the result over the offer, and
// the rank collects it from there, so a cache line crosses between cores twice instead of four times.
// When all buffers are in windows, the owner reads and writes them directly instead.
type exchangeRun struct {
	peers      []exchangePeer // all ranks, in order
	phase      exchangePhase
	cursor     int // the next peer, in the phases that visit each once
	sliceBytes int
	pieceBytes int
	pieces     int
	reduced    int
	// locations holds this rank's buffers as peers can find them.
	locations [2]uint64
}

type exchangePeer struct {
	link               *shm.Link // nil for this rank
	offered, collected int
	offers             [plan.Depth]unsafe.Pointer
	locations          [2]uint64
}

type exchangePhase uint8

const (
	announcing exchangePhase = iota
	surveying
	staged
	direct
	concluding
	leaving
)

func (e *Engine) canExchange(c *call.Call) bool {
	return c.Algorithm == plan.DDATree && c.Collective == plan.AllReduce && c.Protocol == plan.Simple &&
		c.Form == 0 && e.direct != nil
}

func (r *exchangeRun) start(t *Task) runner {
	e := t.engine
	if r.peers == nil {
		r.peers = make([]exchangePeer, e.Size)
		for rank := range r.peers {
			r.peers[rank].link = e.direct[rank]
		}
	}
	for rank := range r.peers {
		r.peers[rank].offered, r.peers[rank].collected = 0, 0
	}
	t.kernel = reduce.KernelFor(t.Type, t.Op)
	r.sliceBytes = t.Route.ChunkBytes(t.PartBytes())
	r.pieceBytes = e.PieceBytes[plan.Simple]
	r.pieces = max(1, call.CeilDiv(r.sliceBytes, r.pieceBytes))
	r.phase, r.cursor, r.reduced = staged, 0, 0
	if e.windows.Any() {
		r.phase = announcing
		r.locations = [2]uint64{e.windows.Locate(e.Rank, &t.Src), e.windows.Locate(e.Rank, &t.Dst)}
		r.peers[e.Rank].locations = r.locations
	}
	return r
}

func (r *exchangeRun) advance(t *Task) bool {
	for {
		switch r.phase {
		case staged:
			return r.advanceStaged(t)
		case announcing, concluding:
			if !r.tellPeers(t) {
				return false
			}
		case surveying, leaving:
			if !r.hearPeers(t) {
				return false
			}
			if r.phase == leaving {
				return r.confirm(t)
			}
		case direct:
			if !r.reduceDirectly(t) {
				return false
			}
		}
		r.nextPhase()
	}
}

func (r *exchangeRun) nextPhase() {
	r.phase, r.cursor = r.phase+1, 0
	if r.phase != staged {
		return
	}
	for rank := range r.peers {
		if where := r.peers[rank].locations; where[0] == call.Private || where[1] == call.Private {
			return
		}
	}
	r.phase = direct
}

// span returns where a piece of a rank's slice lies in the buffers.
func (r *exchangeRun) span(t *Task, owner, piece int) (offset, bytes int) {
	within := piece * r.pieceBytes
	offset = owner*r.sliceBytes + within
	return offset, max(0, min(r.pieceBytes, r.sliceBytes-within, t.Src.Bytes-offset))
}

func (t *Task) simpleMessage(bytes int) *transport.Message {
	t.message = transport.Message{Signature: t.signature + uint64(t.Src.Bytes), Bytes: bytes, Protocol: plan.Simple}
	return &t.message
}

// advanceStaged takes the three stages in turn, each on its own obstacle slot, until none can move.
func (r *exchangeRun) advanceStaged(t *Task) bool {
	for range burst {
		before := t.progress
		r.offer(t)
		r.reduceOffers(t)
		if r.collect(t) && r.reduced == r.pieces {
			return true
		}
		if t.progress == before {
			break
		}
	}
	return false
}

func (r *exchangeRun) offer(t *Task) {
	t.obstacles[0].present = false
	for rank := range r.peers {
		p := &r.peers[rank]
		if p.link == nil || p.offered == r.pieces || p.offered-p.collected == plan.Depth {
			continue
		}
		offset, bytes := r.span(t, rank, p.offered)
		m := t.simpleMessage(bytes)
		if slot := t.reserve(0, rank, p.link, m); slot != nil {
			t.send(rank, p.link, m, at(&t.Src, offset, bytes))
			p.offers[p.offered%plan.Depth] = slot
			p.offered++
			t.advanced()
		}
	}
}

func (r *exchangeRun) reduceOffers(t *Task) {
	if r.reduced == r.pieces {
		t.obstacles[1].present = false
		return
	}
	e, v := t.engine, &t.engine.mover
	offset, bytes := r.span(t, e.Rank, r.reduced)
	m := t.simpleMessage(bytes)
	v.sources, v.targets = v.sources[:0], v.targets[:0]
	for rank := range r.peers {
		if link := r.peers[rank].link; link == nil {
			v.sources = append(v.sources, at(&t.Src, offset, bytes))
		} else if offer := t.receive(1, rank, link, m); offer != nil {
			v.sources, v.targets = append(v.sources, offer), append(v.targets, offer)
		} else {
			return
		}
	}
	result := at(&t.Dst, offset, bytes)
	if t.streams() {
		t.kernel.Run(v.targets, v.sources, bytes, t.Divisor(e.Size))
		t.deliver(result, v.targets[0], bytes)
	} else {
		v.targets = append(v.targets, result)
		t.kernel.Run(v.targets, v.sources, bytes, t.Divisor(e.Size))
	}
	for rank := range r.peers {
		if link := r.peers[rank].link; link != nil {
			link.Release()
			e.traffic[rank] += uint64(bytes)
		}
	}
	r.reduced++
	t.advanced()
}

// collect reports whether every result has been collected.
func (r *exchangeRun) collect(t *Task) bool {
	t.obstacles[2].present = false
	complete := true
	for rank := range r.peers {
		p := &r.peers[rank]
		if p.link == nil {
			continue
		}
		// Until this rank has answered the peer's offer, the peer has hardly answered ours, and looking
		// would only pull away the line that it is about to write.
		if p.collected < min(p.offered, r.reduced) {
			if p.link.InFlightAtMost(p.offered - p.collected - 1) {
				offset, bytes := r.span(t, rank, p.collected)
				t.deliver(at(&t.Dst, offset, bytes), p.offers[p.collected%plan.Depth], bytes)
				p.collected++
				t.advanced()
			} else {
				t.obstacles[2] = obstacle{present: true, peer: rank}
			}
		}
		complete = complete && p.collected == r.pieces
	}
	return complete
}

// tellPeers and hearPeers make a barrier that carries the ranks' locations.
func (r *exchangeRun) tellPeers(t *Task) bool {
	m := t.simpleMessage(int(unsafe.Sizeof(r.locations)))
	for ; r.cursor < len(r.peers); r.cursor++ {
		if link := r.peers[r.cursor].link; link != nil {
			if t.reserve(0, r.cursor, link, m) == nil {
				return false
			}
			link.Send(m, unsafe.Pointer(&r.locations))
			t.advanced()
		}
	}
	return true
}

func (r *exchangeRun) hearPeers(t *Task) bool {
	m := t.simpleMessage(int(unsafe.Sizeof(r.locations)))
	for ; r.cursor < len(r.peers); r.cursor++ {
		if p := &r.peers[r.cursor]; p.link != nil {
			data := t.receive(0, r.cursor, p.link, m)
			if data == nil {
				return false
			}
			p.locations = *(*[2]uint64)(data)
			p.link.Release()
			t.advanced()
		}
	}
	return true
}

func (r *exchangeRun) reduceDirectly(t *Task) bool {
	e, v := t.engine, &t.engine.mover
	t.obstacles[0].present = false
	offset, _ := r.span(t, e.Rank, r.reduced)
	end := min(offset+burst*r.pieceBytes, (e.Rank+1)*r.sliceBytes, t.Src.Bytes)
	if end > offset {
		v.sources, v.targets = v.sources[:0], v.targets[:0]
		for rank := range r.peers {
			where := &r.peers[rank].locations
			v.sources = append(v.sources, memory.Pointer(e.windows.Resolve(rank, where[0])+uintptr(offset)))
			v.targets = append(v.targets, memory.Pointer(e.windows.Resolve(rank, where[1])+uintptr(offset)))
		}
		t.kernel.Run(v.targets, v.sources, end-offset, t.Divisor(e.Size))
	}
	r.reduced += burst
	t.advanced()
	if r.reduced < r.pieces {
		return false
	}
	// Each peer has read its slice from this rank, and been written this rank's.
	for rank := range r.peers {
		if rank != e.Rank {
			e.traffic[rank] += uint64(r.sliceLength(t, rank) + r.sliceLength(t, e.Rank))
		}
	}
	return true
}

// withdraw comes before a failed call returns. Its caller may then change the source, which a slow peer has
// yet to read, and that peer may already hold this rank's last message.
func (r *exchangeRun) withdraw(t *Task) {
	for rank := range r.peers {
		if link := r.peers[rank].link; link != nil {
			link.Withdraw(t.signature)
		}
	}
}

// confirm keeps a call that may have read withdrawn data from succeeding. The peer's fault will end it.
func (r *exchangeRun) confirm(t *Task) bool {
	for rank := range r.peers {
		if link := r.peers[rank].link; health.Checked && link != nil && link.Withdrawn(t.signature) {
			t.obstacles[0] = obstacle{present: true, peer: rank}
			return false
		}
	}
	return true
}

func (r *exchangeRun) sliceLength(t *Task, owner int) int {
	return max(0, min(r.sliceBytes, t.Src.Bytes-owner*r.sliceBytes))
}
