package host

// A rank offers each peer a slice in a slot. The peer writes its answer over the offer, and the rank collects the
// answer while it writes its next offer there. So whenever a cache line crosses between cores, it carries data.
//
// In an all-reduce the offers are the peer's chunk, and the answers its results. In an all-gather or an all-to-all
// the offers are the first half of what the peer gets, and the answers the second half of what it gives.

import (
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

const lineBytes = 64

// span is a range of a caller's buffer.
type span struct {
	start unsafe.Pointer
	bytes int
}

// The halves of a part. An all-reduce has none.
const (
	offeredHalf = iota
	answeredHalf
)

// slice returns a slice of what a buffer has for a rank, or from it.
func (r *exchangeRun) slice(t *Task, buffer *call.Region, rank, half, slice int) span {
	start, end := rank*r.chunkBytes, buffer.Bytes
	if t.Collective != plan.AllReduce {
		part := rank * strideOf(buffer, t.PartBytes())
		start, end = part+half*r.chunkBytes, part+t.PartBytes()
	}
	offset := start + slice*r.sliceBytes
	bytes := max(0, min(r.sliceBytes, min(start+r.chunkBytes, end)-offset))
	return span{at(buffer, offset, bytes), bytes}
}

// advanceStaged takes the three stages in turn, each on its own obstacle slot, until none can move.
func (r *exchangeRun) advanceStaged(t *Task) bool {
	for range burst {
		before := t.progress
		r.offer(t)
		r.answer(t)
		if r.collect(t) && r.answered == r.sliceCount {
			return true
		}
		if t.progress == before {
			break
		}
	}
	return false
}

// offer fills the slots that hold no answer.
func (r *exchangeRun) offer(t *Task) {
	t.obstacles[0].present = false
	for rank := range r.peers {
		p := &r.peers[rank]
		if p.link == nil || p.offered == r.sliceCount || p.offered-p.collected == plan.Depth {
			continue
		}
		offer := r.slice(t, &t.Src, rank, offeredHalf, p.offered)
		if slot := t.reserve(0, rank, p.link, t.simpleMessage(offer.bytes)); slot != nil {
			reduce.Copy(slot, offer.start, offer.bytes)
			p.send(t, rank, slot)
		}
	}
}

// send sends the task's message, whose slot is full.
func (p *exchangePeer) send(t *Task, rank int, slot unsafe.Pointer) {
	t.send(rank, p.link, &t.message, slot)
	p.offers[p.offered%plan.Depth] = slot
	p.offered++
	t.advanced()
}

// answer answers one offer of every peer.
func (r *exchangeRun) answer(t *Task) {
	t.obstacles[1].present = false
	if r.answered == r.sliceCount {
		return
	}
	e, v := t.engine, &t.engine.mover
	own := r.slice(t, &t.Src, e.Rank, offeredHalf, r.answered)
	m := t.simpleMessage(own.bytes)
	v.sources, v.targets = v.sources[:0], v.targets[:0]
	for rank := range r.peers {
		p := &r.peers[rank]
		if p.link == nil {
			v.sources = append(v.sources, own.start)
			continue
		}
		offer := t.receive(1, rank, p.link, m)
		// In an all-to-all in place, the peer's offer lands on this rank's, which must have left.
		if offer == nil || t.Collective == plan.AllToAll && p.offered <= r.answered {
			return
		}
		v.sources, v.targets = append(v.sources, offer), append(v.targets, offer)
	}
	if own.bytes < 2*eagerBytes { // too short for the reduction's own prefetching to overlap the peers' lines
		for _, offer := range v.targets {
			memory.PrefetchForWrite(offer, own.bytes)
		}
	}
	if t.Collective == plan.AllReduce {
		r.answerWithSum(t, own.bytes)
	} else {
		r.answerWithHalves(t)
	}
	r.answered++
	t.advanced()
}

func (r *exchangeRun) answerWithSum(t *Task, bytes int) {
	e, v := t.engine, &t.engine.mover
	result := r.slice(t, &t.Dst, e.Rank, offeredHalf, r.answered).start
	v.sources = t.withResidual(v.sources, e.Rank*r.chunkBytes+r.answered*r.sliceBytes, bytes)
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
}

func (r *exchangeRun) answerWithHalves(t *Task) {
	e := t.engine
	for rank := range r.peers {
		if link := r.peers[rank].link; link != nil {
			answer := r.slice(t, &t.Src, rank, answeredHalf, r.answered)
			t.trade(r.slice(t, &t.Dst, rank, offeredHalf, r.answered), e.mover.sources[rank], answer)
			link.Release()
			e.traffic[rank] += uint64(answer.bytes)
		}
	}
	for half := range answeredHalf + 1 {
		dst, src := r.slice(t, &t.Dst, e.Rank, half, r.answered), r.slice(t, &t.Src, e.Rank, half, r.answered)
		if dst != src {
			t.deliver(dst.start, src.start, dst.bytes)
		}
	}
}

// collect reports whether every answer has been collected.
func (r *exchangeRun) collect(t *Task) bool {
	t.obstacles[2].present = false
	complete := true
	for rank := range r.peers {
		p := &r.peers[rank]
		if p.link == nil {
			continue
		}
		// Until this rank has answered the peer's offer, the peer has hardly answered ours, and looking would only
		// pull away the line that it is about to write. With a slot to spare, the next offer would not go here.
		if p.collected < min(p.offered, r.answered) && p.offered == min(p.collected+plan.Depth, r.sliceCount) {
			if p.link.InFlightAtMost(p.offered - p.collected - 1) {
				r.collectFrom(t, rank, p)
			} else {
				t.obstacles[2] = obstacle{present: true, peer: rank}
			}
		}
		complete = complete && p.collected == r.sliceCount
	}
	return complete
}

func (r *exchangeRun) collectFrom(t *Task, rank int, p *exchangePeer) {
	slot, result := p.offers[p.collected%plan.Depth], r.slice(t, &t.Dst, rank, answeredHalf, p.collected)
	p.collected++
	t.advanced()
	// The last offers may be so short that they travel elsewhere.
	next := r.slice(t, &t.Src, rank, offeredHalf, p.offered)
	if p.offered < r.sliceCount && p.link.Reserve(t.simpleMessage(next.bytes)) == slot {
		t.trade(result, slot, next)
		p.send(t, rank, slot)
	} else {
		t.trade(result, slot, span{})
	}
}

// trade empties a slot into the caller's destination, and fills it from the source.
func (t *Task) trade(dst span, slot unsafe.Pointer, src span) {
	both := min(dst.bytes, src.bytes)
	if t.streams() {
		reduce.TradeStreaming(dst.start, slot, src.start, both)
	} else {
		reduce.Trade(dst.start, slot, src.start, both)
	}
	if dst.bytes > both {
		reduce.Take(unsafe.Add(dst.start, both), unsafe.Add(slot, both), dst.bytes-both)
	} else if src.bytes > both {
		reduce.Copy(unsafe.Add(slot, both), unsafe.Add(src.start, both), src.bytes-both)
	}
}
