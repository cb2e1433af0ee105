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

// exchangeRun is the fused form, in shared memory, of the dda-tree all-reduce and of long all-gathers and all-to-alls.
// Its data goes through the links' slots, as staged.go describes. When all buffers of an all-reduce are in windows,
// the owner of a chunk reads and writes them directly instead.
type exchangeRun struct {
	peers      []exchangePeer // all ranks, in order
	phase      exchangePhase
	cursor     int // the next peer, in the phases that visit each once
	chunkBytes int // what a rank offers each peer, at most
	sliceBytes int
	sliceCount int
	answered   int
	// locations holds this rank's buffers as peers can find them.
	locations [2]uint64
}

type exchangePeer struct {
	link               *shm.Link // nil for this rank
	offered, collected int
	offers             [plan.Depth]unsafe.Pointer
	locations          [2]uint64
}

// Many ranks cut an all-reduce into chunks of a slot or two, whose stages overlap only in shorter slices.
const (
	shortChunkBytes      = 64 << 10
	shortChunkSliceBytes = 8 << 10
)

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
	switch {
	case c.Protocol != plan.Simple || c.Form != 0 || e.direct == nil:
		return false
	case c.Collective == plan.AllGather || c.Collective == plan.AllToAll:
		return c.Algorithm == plan.DDAFlat && c.PartBytes() > e.SliceBytes[plan.Simple]
	}
	return c.Collective == plan.AllReduce && c.Algorithm == plan.DDATree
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
	if t.Collective == plan.AllReduce {
		t.kernel, r.chunkBytes = reduce.KernelFor(t.Type, t.Op), t.Route.ChunkBytes(t.PartBytes())
	} else {
		r.chunkBytes = call.RoundUp(call.CeilDiv(t.PartBytes(), 2), lineBytes)
	}
	if r.sliceBytes = e.SliceBytes[plan.Simple]; t.Collective == plan.AllReduce && e.Size >= manyRanks && r.chunkBytes <= shortChunkBytes {
		r.sliceBytes = min(r.sliceBytes, shortChunkSliceBytes)
	}
	r.sliceCount = max(1, call.CeilDiv(r.chunkBytes, r.sliceBytes))
	r.phase, r.cursor, r.answered = staged, 0, 0
	if t.Collective == plan.AllReduce && e.windows.Any() {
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

func (t *Task) simpleMessage(bytes int) *transport.Message {
	t.message = transport.Message{Signature: t.signature + uint64(t.PartBytes()), Bytes: bytes, Protocol: plan.Simple}
	return &t.message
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
	offset := e.Rank*r.chunkBytes + r.answered*r.sliceBytes
	end := min(offset+burst*r.sliceBytes, (e.Rank+1)*r.chunkBytes, t.Src.Bytes)
	if end > offset {
		v.sources, v.targets = v.sources[:0], v.targets[:0]
		for rank := range r.peers {
			where := &r.peers[rank].locations
			v.sources = append(v.sources, memory.Pointer(e.windows.Resolve(rank, where[0])+uintptr(offset)))
			v.targets = append(v.targets, memory.Pointer(e.windows.Resolve(rank, where[1])+uintptr(offset)))
		}
		v.sources = t.withResidual(v.sources, offset, end-offset)
		t.kernel.Run(v.targets, v.sources, end-offset, t.Divisor(e.Size))
	}
	r.answered += burst
	t.advanced()
	if r.answered < r.sliceCount {
		return false
	}
	// Each peer has read its chunk from this rank, and been written this rank's.
	for rank := range r.peers {
		if rank != e.Rank {
			e.traffic[rank] += uint64(r.chunkLength(t, rank) + r.chunkLength(t, e.Rank))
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

func (r *exchangeRun) chunkLength(t *Task, owner int) int {
	return max(0, min(r.chunkBytes, t.Src.Bytes-owner*r.chunkBytes))
}
