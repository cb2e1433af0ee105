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
// In round i a channel takes its collective's first stage on its slice i, the second on slice i-1, and so on.
type compressedRun struct {
	stages               []stage
	share, total, length int // in elements: of a rank's share, the larger buffer and a slice
	sliceCount, channels int
	cursors              [Workers]stageCursor
}

type stageCursor struct{ round, stage, peer int }

// stage does its work on one slice, if the links let it.
type stage func(r *compressedRun, t *Task, channel, slice int) bool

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

// newCoder makes the engine's coder, unless it has one.
func (e *Engine) newCoder() *coder {
	if e.coder == nil {
		e.coder = &coder{terms: make([]quant.Operand, e.Size)}
	}
	return e.coder
}

func (r *compressedRun) start(t *Task) runner {
	e := t.engine
	e.newCoder()
	*r = compressedRun{stages: compressedStages[t.Collective], channels: 1}
	r.share, r.total = t.Share(e.Size)
	r.length = call.SliceLength(min(e.SliceBytes[plan.Simple], shortSliceBytes))
	r.sliceCount = max(1, call.CeilDiv(r.share, r.length))
	if e.AmongKernels { // which need a channel for each block
		r.channels = min(Workers, r.sliceCount)
	}
	return r
}

func (r *compressedRun) advance(t *Task) bool {
	t.engine.coder.Reset(t.Format(), t.Type)
	done := true
	for channel := range r.channels {
		done = r.work(t, channel) && done
	}
	clear(t.engine.coder.terms)
	return done
}

func (r *compressedRun) work(t *Task, channel int) bool {
	c, turns := &r.cursors[channel], call.CeilDiv(r.sliceCount-channel, r.channels)
	for last := c.round + burst; c.round < turns+len(r.stages)-1; c.round, c.stage = c.round+1, 0 {
		if c.round == last {
			return false
		}
		for ; c.stage < len(r.stages); c.stage, c.peer = c.stage+1, 0 {
			if turn := c.round - c.stage; turn >= 0 && turn < turns && !r.stages[c.stage](r, t, channel, channel+turn*r.channels) {
				return false
			}
		}
	}
	t.obstacles[channel].present = false
	return true
}

// count returns the elements in a slice of a rank's share.
func (r *compressedRun) count(owner, slice int) int {
	skipped := slice * r.length
	return max(0, min(r.length, r.share-skipped, r.total-owner*r.share-skipped))
}

// elements returns that slice in a buffer, which holds either all shares or just the one.
func (r *compressedRun) elements(t *Task, buffer *call.Region, owner, slice int) quant.Operand {
	first, size := slice*r.length, t.Type.Size()
	if buffer.Bytes == r.total*size {
		first += owner * r.share
	}
	return quant.Elements(at(buffer, first*size, r.count(owner, slice)))
}

func (t *Task) compressedMessage(count int) *transport.Message {
	t.message = transport.Message{Signature: t.signature + uint64(t.PartBytes()), Bytes: t.Format().WireBytes(count), Protocol: plan.Simple}
	return &t.message
}

// offer sends each peer its share. Each rank starts with another peer, which spreads the load over the links.
func (r *compressedRun) offer(t *Task, channel, slice int) bool {
	e := t.engine
	for c := &r.cursors[channel]; c.peer < e.Size-1; c.peer++ {
		peer := (e.Rank + 1 + c.peer) % e.Size
		link, count := e.Transport.Link(peer, channel), r.count(peer, slice)
		m := t.compressedMessage(count)
		slot := t.reserve(channel, peer, link, m)
		if slot == nil {
			return false
		}
		e.coder.Convert(quant.Message(slot), r.elements(t, &t.Src, peer, slice), count)
		t.send(peer, link, m, slot)
		t.advanced()
	}
	if t.Collective == plan.AllToAll { // its own share needs no link, and so no rounding
		e.coder.terms[0] = r.elements(t, &t.Src, e.Rank, slice)
		e.coder.Sum(r.elements(t, &t.Dst, e.Rank, slice), e.coder.terms[:1], r.count(e.Rank, slice), 0)
	}
	return true
}

// collect decodes each peer's share.
func (r *compressedRun) collect(t *Task, channel, slice int) bool {
	e := t.engine
	for c := &r.cursors[channel]; c.peer < e.Size-1; c.peer++ {
		peer := (e.Rank + e.Size - 1 - c.peer) % e.Size
		link, count := e.Transport.Link(peer, channel), r.count(peer, slice)
		data := t.receive(channel, peer, link, t.compressedMessage(count))
		if data == nil {
			return false
		}
		e.coder.Convert(r.elements(t, &t.Dst, peer, slice), quant.Message(data), count)
		link.Release()
		t.advanced()
	}
	return true
}

func (r *compressedRun) sumAndKeep(t *Task, channel, slice int) bool {
	if !r.gatherTerms(t, channel, slice) {
		return false
	}
	r.sum(t, channel, slice, r.elements(t, &t.Dst, t.engine.Rank, slice))
	return true
}

func (r *compressedRun) sumAndSpread(t *Task, channel, slice int) bool {
	if !r.gatherTerms(t, channel, slice) {
		return false
	}
	slot := r.reserveAll(t, channel, slice)
	if slot != nil {
		r.sum(t, channel, slice, quant.Message(slot))
		r.spread(t, channel, slice, slot)
	}
	return slot != nil
}

func (r *compressedRun) spreadOwn(t *Task, channel, slice int) bool {
	e, slot := t.engine, r.reserveAll(t, channel, slice)
	if slot != nil {
		e.coder.Convert(quant.Message(slot), r.elements(t, &t.Src, e.Rank, slice), r.count(e.Rank, slice))
		r.spread(t, channel, slice, slot)
	}
	return slot != nil
}

// gatherTerms reports whether every peer's offer is there. This rank's own term is never rounded.
func (r *compressedRun) gatherTerms(t *Task, channel, slice int) bool {
	e := t.engine
	m := t.compressedMessage(r.count(e.Rank, slice))
	for rank := range e.Size {
		if rank == e.Rank {
			e.coder.terms[rank] = r.elements(t, &t.Src, rank, slice)
		} else if data := t.receive(channel, rank, e.Transport.Link(rank, channel), m); data != nil {
			e.coder.terms[rank] = quant.Message(data)
		} else {
			return false
		}
	}
	return true
}

func (r *compressedRun) sum(t *Task, channel, slice int, result quant.Operand) {
	e := t.engine
	e.coder.Sum(result, e.coder.terms, r.count(e.Rank, slice), t.Divisor(e.Size))
	for rank := range e.Size {
		if rank != e.Rank {
			e.Transport.Link(rank, channel).Release()
		}
	}
	t.advanced()
}

// reserveAll returns the slot of the peer that spread serves last, or nil unless every link has room.
func (r *compressedRun) reserveAll(t *Task, channel, slice int) (slot unsafe.Pointer) {
	e := t.engine
	m := t.compressedMessage(r.count(e.Rank, slice))
	for i := 1; i < e.Size; i++ {
		peer := (e.Rank + i) % e.Size
		if slot = t.reserve(channel, peer, e.Transport.Link(peer, channel), m); slot == nil {
			break
		}
	}
	return slot
}

// spread sends this rank's share to all. It keeps what they will decode, so that all end with the same bits.
func (r *compressedRun) spread(t *Task, channel, slice int, data unsafe.Pointer) {
	e := t.engine
	count := r.count(e.Rank, slice)
	e.coder.Convert(r.elements(t, &t.Dst, e.Rank, slice), quant.Message(data), count)
	for i := 1; i < e.Size; i++ {
		peer := (e.Rank + i) % e.Size
		t.send(peer, e.Transport.Link(peer, channel), t.compressedMessage(count), data)
	}
	t.advanced()
}
