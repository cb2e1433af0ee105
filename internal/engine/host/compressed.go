package host

import (
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/quant"
	"github.com/shoal/shoal/internal/transport"
)

// compressedRun is a collective whose messages are quantised. They are encoded into the links' slots, and summed
// or decoded from there. The GPU's compress.cuh sends the same messages in the same order.
//
// In round i a lane takes its collective's first stage on its piece i, the second on piece i-1, and so on.
type compressedRun struct {
	stages               []stage
	share, total, length int // in elements: of a rank's share, the larger buffer and a piece
	pieces, lanes        int
	cursors              [Workers]stageCursor
}

type stageCursor struct{ round, stage, peer int }

// stage does its work on one piece, if the links let it.
type stage func(r *compressedRun, t *Task, lane, piece int) bool

var compressedStages = [plan.NumCollectives][]stage{
	plan.AllReduce:     {(*compressedRun).offer, (*compressedRun).sumAndSpread, (*compressedRun).collect},
	plan.ReduceScatter: {(*compressedRun).offer, (*compressedRun).sumAndKeep},
	plan.AllGather:     {(*compressedRun).spreadOwn, (*compressedRun).collect},
	plan.AllToAll:      {(*compressedRun).offer, (*compressedRun).collect},
}

// coder is the working space of the stage that is being taken.
type coder struct {
	quant.Codec
	terms []quant.Operand
}

func (r *compressedRun) start(t *Task) runner {
	e := t.engine
	if e.coder == nil {
		e.coder = &coder{terms: make([]quant.Operand, e.Size)}
	}
	*r = compressedRun{stages: compressedStages[t.Collective], lanes: 1}
	r.share, r.total = t.Share(e.Size)
	r.length = call.PieceLength(min(e.PieceBytes[plan.Simple], shortPieceBytes))
	r.pieces = max(1, call.CeilDiv(r.share, r.length))
	if e.AmongKernels { // which need a lane for each block
		r.lanes = min(Workers, r.pieces)
	}
	return r
}

func (r *compressedRun) advance(t *Task) bool {
	t.engine.coder.Reset(t.Format(), t.Type)
	done := true
	for lane := range r.lanes {
		done = r.work(t, lane) && done
	}
	clear(t.engine.coder.terms)
	return done
}

func (r *compressedRun) work(t *Task, lane int) bool {
	c, turns := &r.cursors[lane], call.CeilDiv(r.pieces-lane, r.lanes)
	for last := c.round + burst; c.round < turns+len(r.stages)-1; c.round, c.stage = c.round+1, 0 {
		if c.round == last {
			return false
		}
		for ; c.stage < len(r.stages); c.stage, c.peer = c.stage+1, 0 {
			if turn := c.round - c.stage; turn >= 0 && turn < turns && !r.stages[c.stage](r, t, lane, lane+turn*r.lanes) {
				return false
			}
		}
	}
	t.obstacles[lane].present = false
	return true
}

// count returns the elements in a piece of a rank's share.
func (r *compressedRun) count(owner, piece int) int {
	skipped := piece * r.length
	return max(0, min(r.length, r.share-skipped, r.total-owner*r.share-skipped))
}

// elements returns that piece in a buffer, which holds either all shares or just the one.
func (r *compressedRun) elements(t *Task, buffer *call.Region, owner, piece int) quant.Operand {
	first, size := piece*r.length, t.Type.Size()
	if buffer.Bytes == r.total*size {
		first += owner * r.share
	}
	return quant.Elements(at(buffer, first*size, r.count(owner, piece)))
}

func (t *Task) compressedMessage(count int) *transport.Message {
	t.message = transport.Message{Signature: t.signature + uint64(t.PartBytes()), Bytes: quant.WireBytes(count), Protocol: plan.Simple}
	return &t.message
}

// offer sends each peer its share. Each rank starts with another peer, which spreads the load over the links.
func (r *compressedRun) offer(t *Task, lane, piece int) bool {
	e := t.engine
	for c := &r.cursors[lane]; c.peer < e.Size-1; c.peer++ {
		peer := (e.Rank + 1 + c.peer) % e.Size
		link, count := e.Transport.Link(peer, lane), r.count(peer, piece)
		m := t.compressedMessage(count)
		slot := t.reserve(lane, peer, link, m)
		if slot == nil {
			return false
		}
		e.coder.Convert(quant.Message(slot), r.elements(t, &t.Src, peer, piece), count)
		t.send(peer, link, m, slot)
		t.advanced()
	}
	if t.Collective == plan.AllToAll { // its own share needs no link, and so no rounding
		e.coder.terms[0] = r.elements(t, &t.Src, e.Rank, piece)
		e.coder.Sum(r.elements(t, &t.Dst, e.Rank, piece), e.coder.terms[:1], r.count(e.Rank, piece), 0)
	}
	return true
}

// collect decodes each peer's share.
func (r *compressedRun) collect(t *Task, lane, piece int) bool {
	e := t.engine
	for c := &r.cursors[lane]; c.peer < e.Size-1; c.peer++ {
		peer := (e.Rank + e.Size - 1 - c.peer) % e.Size
		link, count := e.Transport.Link(peer, lane), r.count(peer, piece)
		data := t.receive(lane, peer, link, t.compressedMessage(count))
		if data == nil {
			return false
		}
		e.coder.Convert(r.elements(t, &t.Dst, peer, piece), quant.Message(data), count)
		link.Release()
		t.advanced()
	}
	return true
}

func (r *compressedRun) sumAndKeep(t *Task, lane, piece int) bool {
	if !r.gatherTerms(t, lane, piece) {
		return false
	}
	r.sum(t, lane, piece, r.elements(t, &t.Dst, t.engine.Rank, piece))
	return true
}

func (r *compressedRun) sumAndSpread(t *Task, lane, piece int) bool {
	if !r.gatherTerms(t, lane, piece) {
		return false
	}
	slot := r.reserveAll(t, lane, piece)
	if slot != nil {
		r.sum(t, lane, piece, quant.Message(slot))
		r.spread(t, lane, piece, slot)
	}
	return slot != nil
}

func (r *compressedRun) spreadOwn(t *Task, lane, piece int) bool {
	e, slot := t.engine, r.reserveAll(t, lane, piece)
	if slot != nil {
		e.coder.Convert(quant.Message(slot), r.elements(t, &t.Src, e.Rank, piece), r.count(e.Rank, piece))
		r.spread(t, lane, piece, slot)
	}
	return slot != nil
}

// gatherTerms reports whether every peer's offer is there. This rank's own term is never rounded.
func (r *compressedRun) gatherTerms(t *Task, lane, piece int) bool {
	e := t.engine
	m := t.compressedMessage(r.count(e.Rank, piece))
	for rank := range e.Size {
		if rank == e.Rank {
			e.coder.terms[rank] = r.elements(t, &t.Src, rank, piece)
		} else if data := t.receive(lane, rank, e.Transport.Link(rank, lane), m); data != nil {
			e.coder.terms[rank] = quant.Message(data)
		} else {
			return false
		}
	}
	return true
}

func (r *compressedRun) sum(t *Task, lane, piece int, result quant.Operand) {
	e := t.engine
	e.coder.Sum(result, e.coder.terms, r.count(e.Rank, piece), t.Divisor(e.Size))
	for rank := range e.Size {
		if rank != e.Rank {
			e.Transport.Link(rank, lane).Release()
		}
	}
	t.advanced()
}

// reserveAll returns the slot of the peer that spread serves last, or nil unless every link has room.
func (r *compressedRun) reserveAll(t *Task, lane, piece int) (slot unsafe.Pointer) {
	e := t.engine
	m := t.compressedMessage(r.count(e.Rank, piece))
	for i := 1; i < e.Size; i++ {
		peer := (e.Rank + i) % e.Size
		if slot = t.reserve(lane, peer, e.Transport.Link(peer, lane), m); slot == nil {
			break
		}
	}
	return slot
}

// spread sends this rank's share to all. It keeps what they will decode, so that all end with the same bits.
func (r *compressedRun) spread(t *Task, lane, piece int, data unsafe.Pointer) {
	e := t.engine
	count := r.count(e.Rank, piece)
	e.coder.Convert(r.elements(t, &t.Dst, e.Rank, piece), quant.Message(data), count)
	for i := 1; i < e.Size; i++ {
		peer := (e.Rank + i) % e.Size
		t.send(peer, e.Transport.Link(peer, lane), t.compressedMessage(count), data)
	}
	t.advanced()
}
