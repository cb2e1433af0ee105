package host

import (
	"context"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
	"github.com/shoal/shoal/internal/transport/shm"
)

// multicastRun is the fused form of the collectives in which a rank sends the same data to all its peers: it writes
// that data once, in its multicast queue. Each step carries a slice of a broadcast, an all-gather or a one-shot
// all-reduce. A short two-shot all-reduce has two steps: the ranks post their inputs, and then the sums of their chunks.
//
// All ranks must take this form together, so the choice rests only on facts that they share.
type multicastRun struct {
	multicastCall
	dst, src  unsafe.Pointer
	signature uint64
	step      int
	posted    bool
	// waitsFor is the rank that stood in the way last, and rejected is set if its message belongs to another call.
	waitsFor int
	rejected error
}

// multicastCall is what a multicastRun knows before it has its buffers.
type multicastCall struct {
	collective        plan.Collective
	twoShot           bool
	root              int
	bytes, sliceBytes int
	chunkBytes        int
	steps             int
	kernel            *reduce.Kernel // nil unless the call reduces
	divisor           int
}

// manyRanks is the number from which a rank gains by writing once when all ranks write. With fewer, the links' spare
// slots save more.
const manyRanks = 6

func (e *Engine) canMulticast(c *call.Call) bool {
	switch {
	case e.multicast == nil || c.Protocol != plan.Simple || c.Form != 0 || c.Epilogue != 0:
		return false
	case c.Collective != plan.Broadcast && e.Size < manyRanks:
		return false
	case c.Collective == plan.AllReduce && c.Algorithm == plan.DDATree: // buffers in windows need no copy at all
		return c.Count > 0 && c.PartBytes() <= e.multicast.Capacity() && !e.windows.Any()
	case c.Collective == plan.AllReduce, c.Collective == plan.AllGather, c.Collective == plan.Broadcast, c.Collective == plan.Barrier:
		return c.Algorithm == plan.DDAFlat
	}
	return false
}

func (e *Engine) describeMulticast(c *call.Call) multicastCall {
	m := multicastCall{collective: c.Collective, root: int(c.Root), bytes: c.PartBytes(), sliceBytes: e.SliceBytes[plan.Simple]}
	m.steps = max(1, call.CeilDiv(m.bytes, m.sliceBytes))
	if c.Algorithm == plan.DDATree {
		m.twoShot, m.sliceBytes, m.chunkBytes, m.steps = true, m.bytes, c.Route.ChunkBytes(m.bytes), 2
	}
	if c.Collective == plan.AllReduce {
		m.kernel, m.divisor = reduce.KernelFor(c.Type, c.Op), c.Divisor(e.Size)
	}
	return m
}

func (r *multicastRun) start(t *Task) runner {
	*r = multicastRun{multicastCall: t.engine.describeMulticast(&t.Call), dst: t.Dst.Host, src: t.Src.Host, signature: t.signature}
	return r
}

func (r *multicastRun) advance(t *Task) bool {
	if t.obstacles[0].rejected != nil {
		return false
	}
	e, step, posted, blocked := t.engine, r.step, r.posted, false
	for r.step < min(r.steps, step+burst) && !blocked {
		blocked = !r.takeStep(e, t.streams())
	}
	if r.step != step || r.posted != posted {
		t.advanced()
		e.multicast.Changed()
	}
	if t.obstacles[0].present = false; blocked {
		t.awaitMessage(0, r.waitsFor, r.rejected)
	}
	return r.step == r.steps
}

// multicastShort is runShort for a call in this form.
func (e *Engine) multicastShort(ctx context.Context, p *prepared, dst, src unsafe.Pointer) *Task {
	r := multicastRun{multicastCall: p.multicast, dst: dst, src: src}
	signature := e.numberShort(p)
	r.signature = e.seal(signature)
	took := r.takeStep(e, false)
	e.recordShort(p.shape, p.bytes, signature)
	for polls, yields := 0, 0; r.step < r.steps; took = r.takeStep(e, false) {
		if took {
			e.short.wake(p) // a peer that has fallen asleep is needed for the next step
			continue
		}
		if !r.posted {
			memory.Pause(restingPolls)
			polls += restingPolls
		}
		polls += e.Size
		spun := polls > multicastPolls || e.Oversubscribed && (p.oneWay || e.SharesCPU[r.waitsFor])
		if r.rejected != nil || spun && !e.giveWay(p, &yields) {
			e.short.wake(p)
			c := p.call(dst, src)
			t := e.enqueue(ctx, &c, r.signature)
			t.multicast = r
			return e.release(t)
		}
	}
	return e.endShort(p)
}

// multicastPolls counts looks at single headers, of which a poll makes one for each rank at once.
const multicastPolls = 4 * shortPolls

// carriesSums reports whether this is the second step of a two-shot all-reduce.
func (r *multicastRun) carriesSums() bool { return r.twoShot && r.step == 1 }

// chunk returns the range of a two-shot all-reduce that a rank adds up.
func (r *multicastRun) chunk(rank int) (offset, bytes int) {
	offset = rank * r.chunkBytes
	return offset, max(0, min(r.chunkBytes, r.bytes-offset))
}

// takeStep does what it can of a step, and reports whether that was all of it.
func (r *multicastRun) takeStep(e *Engine, streams bool) bool {
	offset := r.step * r.sliceBytes
	bytes := min(r.sliceBytes, r.bytes-offset)
	if r.carriesSums() {
		offset, bytes = 0, r.chunkBytes
	}
	queues, oneWay := e.multicast, r.collective == plan.Broadcast
	slots := queues.SlotsFor(bytes, oneWay)
	if !r.posted && (!oneWay || e.Rank == r.root) {
		if r.waitsFor = queues.Laggard(slots); r.waitsFor >= 0 {
			return false
		}
		if r.twoShot {
			r.postShot(e, slots)
		} else {
			r.postSlice(e, slots, offset, bytes, streams)
		}
	}
	r.posted = true
	switch {
	case !oneWay:
		if !r.openAll(e, slots, bytes) {
			return false
		}
		r.read(e, offset, bytes, streams)
	case e.Rank != r.root:
		if !r.open(e, r.root, slots) {
			return false
		}
		queues.PrepareRead(r.root, slots, bytes)
		deliver(r.dst, offset, e.short.sources[r.root], bytes, streams)
	}
	queues.Next()
	// The inputs of a two-shot all-reduce are read in the step after theirs.
	if r.step, r.posted = r.step+1, false; !r.carriesSums() {
		queues.Release()
	}
	return true
}

// postSlice posts a slice of the source. While that is on its way, it copies the slice to this rank's own result.
func (r *multicastRun) postSlice(e *Engine, slots *shm.Slots, offset, bytes int, streams bool) {
	if bytes == 0 {
		e.multicast.Post(r.signature)
		e.multicast.PreparePost(slots, 0)
		return
	}
	slice := unsafe.Add(r.src, offset)
	e.multicast.Fill(slots, slice, bytes)
	e.multicast.Post(r.signature)
	e.multicast.PreparePost(slots, bytes)
	for i := range e.short.peers {
		e.traffic[e.short.peers[i].rank] += uint64(bytes)
	}
	if r.collective == plan.AllGather {
		offset += e.Rank * r.bytes
	}
	if r.kernel == nil && unsafe.Add(r.dst, offset) != slice {
		deliver(r.dst, offset, slice, bytes, streams)
	}
}

// postShot posts the input of a two-shot all-reduce, or else the sum of this rank's chunk.
func (r *multicastRun) postShot(e *Engine, slots *shm.Slots) {
	slot, next := e.multicast.Outgoing(slots), r.bytes
	offset, bytes := r.chunk(e.Rank)
	if !r.carriesSums() {
		reduce.Copy(slot, r.src, r.bytes)
		next = r.chunkBytes
	} else if bytes > 0 {
		e.short.targets = append(e.short.targets, slot)
		e.short.reduce(e.Rank, r.kernel, unsafe.Add(r.dst, offset), unsafe.Add(r.src, offset), bytes, r.divisor)
	}
	e.multicast.Post(r.signature)
	e.multicast.PreparePost(e.multicast.SlotsFor(next, false), next)
	for _, peer := range e.short.peers {
		if !r.carriesSums() {
			_, bytes = r.chunk(peer.rank)
		}
		e.traffic[peer.rank] += uint64(bytes)
	}
}

// open reports whether a rank's message for this call is there, and makes it one of the sources.
func (r *multicastRun) open(e *Engine, rank int, slots *shm.Slots) bool {
	if r.waitsFor = rank; !e.multicast.Arrived(rank) {
		return false
	}
	got, data := e.multicast.Open(rank, slots)
	if health.Checked && got != r.signature {
		r.rejected = &transport.SignatureError{Got: got, Want: r.signature}
		return false
	}
	e.short.sources[rank] = data
	return true
}

// openAll opens every peer's message, and then starts fetching what this rank will read of them.
func (r *multicastRun) openAll(e *Engine, slots *shm.Slots, bytes int) bool {
	e.multicast.FetchHeaders()
	for _, peer := range e.short.sameCPUFirst {
		if !r.open(e, peer.rank, slots) {
			return false
		}
	}
	e.multicast.AllHavePosted()
	offset := 0
	if r.twoShot && !r.carriesSums() {
		offset, bytes = r.chunk(e.Rank)
	}
	for i := 0; bytes > 0 && i < len(e.short.peers); i++ {
		source := &e.short.sources[e.short.peers[i].rank]
		if *source = unsafe.Add(*source, offset); !slots.Inline() {
			memory.Prefetch(*source, min(bytes, eagerBytes))
		}
	}
	return true
}

// read turns the peers' messages into results.
func (r *multicastRun) read(e *Engine, offset, bytes int, streams bool) {
	switch s := &e.short; {
	case r.carriesSums():
		for _, peer := range s.peers {
			offset, bytes = r.chunk(peer.rank)
			deliver(r.dst, offset, s.sources[peer.rank], bytes, streams)
		}
	case r.twoShot || bytes == 0:
	case r.kernel != nil:
		s.reduce(e.Rank, r.kernel, unsafe.Add(r.dst, offset), unsafe.Add(r.src, offset), bytes, r.divisor)
	default:
		for _, peer := range s.peers {
			deliver(r.dst, peer.rank*r.bytes+offset, s.sources[peer.rank], bytes, streams)
		}
	}
}
