package sim

import (
	"container/heap"
	"errors"
	"slices"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/plan"
)

// A kernel is the model of what one rank's blocks do.
type kernel interface {
	// peers lists the ranks that its messages index.
	peers() []int
	// lag is the most passes by which one step trails another, and steps is how many all channels take in a pass.
	lag() int
	steps(f *gpu.Forecast) int
	// next describes the step at a block's cursor, and moves that on. It returns false at the end.
	next(f *gpu.Forecast, block int, at *cursor, s *blockStep) bool
}

// A cursor starts as zero.
type cursor struct{ turn, pass, step int }

type blockStep struct {
	sends, receives []message
	// moved is the mean of the bytes that enter the rank and those that leave it.
	moved float64
}

type message struct {
	peer  int
	bytes float64
	// unfinished says that a later step has more to do with the slot.
	unfinished bool
}

// A kernelRun takes every block of every rank through its steps. A step starts when its messages have come and its
// queues have room. What it moves inside the host holds the block until the links have carried it, and what is for the
// network leaves once the step is over. Times are in nanoseconds.
type kernelRun struct {
	traffic
	launch  gpu.Forecast
	prices  algo.StepPrices
	kernels []kernel     // by rank
	blocks  []blockState // by rank, then block
	events  readySteps   // a block's next start or end, with its rank in place of a channel
	end     float64
}

type blockState struct {
	blockStep
	at    cursor
	phase phase
	free  float64
	// in and out are by the index of the peer, and made when they are first needed.
	in, out []*fifo
}

type phase uint8

const (
	waiting phase = iota
	starting
	running
	ended
)

// A fifo holds, for each slot, when the receiver will see its message, and when the sender will see it free.
type fifo struct {
	sent, received   int
	arrives, isEmpty [plan.Depth]float64
}

const nanoseconds = 1e3 // in a microsecond

func runKernels(c *Cluster, prices algo.StepPrices, kernels []kernel, f gpu.Forecast) (*kernelRun, error) {
	r := &kernelRun{traffic: newTraffic(c), launch: f, prices: prices, kernels: kernels, blocks: make([]blockState, len(kernels)*f.Blocks)}
	for i := range r.blocks {
		peers := len(kernels[i/f.Blocks].peers())
		r.blocks[i].in, r.blocks[i].out = make([]*fifo, peers), make([]*fifo, peers)
	}
	for i := range r.blocks {
		r.advance(i/f.Blocks, i%f.Blocks, prices.Start*nanoseconds)
	}
	for len(r.events) > 0 {
		event := heap.Pop(&r.events).(readyStep)
		if rank, block := int(event.channel), int(event.step); r.state(rank, block).phase == starting {
			r.startStep(rank, block, event.time)
		} else {
			r.finishStep(rank, block, event.time)
		}
	}
	if slices.ContainsFunc(r.blocks, func(s blockState) bool { return s.phase != ended }) {
		return nil, errors.New("the kernels deadlock")
	}
	return r, nil
}

func (r *kernelRun) state(rank, block int) *blockState { return &r.blocks[rank*r.launch.Blocks+block] }

// advance gives a block that is free its next step.
func (r *kernelRun) advance(rank, block int, now float64) {
	s := r.state(rank, block)
	s.blockStep = blockStep{sends: s.sends[:0], receives: s.receives[:0]}
	s.free, s.phase, r.end = now, waiting, max(r.end, now)
	if !r.kernels[rank].next(&r.launch, block, &s.at, &s.blockStep) {
		s.phase = ended
	}
	r.schedule(rank, block)
}

// fifos returns a block's queues from and to a peer.
func (r *kernelRun) fifos(rank, block, peer int) (in, out *fifo) {
	s := r.state(rank, block)
	if s.in[peer] == nil {
		other := r.kernels[rank].peers()[peer]
		theirs, back := r.state(other, block), slices.Index(r.kernels[other].peers(), rank)
		s.in[peer], s.out[peer] = new(fifo), new(fifo)
		theirs.in[back], theirs.out[back] = s.out[peer], s.in[peer]
	}
	return s.in[peer], s.out[peer]
}

// schedule gives a waiting block the start of its step, if all that this waits for is under way.
func (r *kernelRun) schedule(rank, block int) {
	s := r.state(rank, block)
	if s.phase != waiting {
		return
	}
	start := s.free
	for _, m := range s.receives {
		in, _ := r.fifos(rank, block, m.peer)
		if in.sent == in.received {
			return
		}
		start = max(start, in.arrives[in.received%plan.Depth])
	}
	for _, m := range s.sends {
		_, out := r.fifos(rank, block, m.peer)
		if out.sent-out.received == plan.Depth {
			return
		}
		start = max(start, out.isEmpty[out.sent%plan.Depth])
	}
	s.phase = starting
	heap.Push(&r.events, readyStep{start, int32(rank), int32(block)})
}

func (r *kernelRun) startStep(rank, block int, now float64) {
	s, peers := r.state(rank, block), r.kernels[rank].peers()
	now += (r.prices.Step + r.prices.Message*float64(len(s.sends))) * nanoseconds
	end := now + s.moved/r.prices.BlockRate*nanoseconds
	for _, m := range s.sends {
		if r.cluster.together(rank, peers[m.peer]) && m.bytes > 0 {
			end = max(end, r.send(rank, peers[m.peer], m.bytes, now))
		}
	}
	if s.phase = running; slices.ContainsFunc(s.sends, func(m message) bool { return !m.unfinished }) {
		end += r.prices.Fence * nanoseconds
	}
	heap.Push(&r.events, readyStep{end, int32(rank), int32(block)})
}

func (r *kernelRun) finishStep(rank, block int, now float64) {
	s, peers := r.state(rank, block), r.kernels[rank].peers()
	for _, m := range s.receives {
		if in, peer := s.in[m.peer], peers[m.peer]; !m.unfinished {
			in.isEmpty[in.received%plan.Depth] = now + r.delay(rank, peer)
			in.received++
			r.schedule(peer, block)
		}
	}
	for _, m := range s.sends {
		out, peer, carried := s.out[m.peer], peers[m.peer], now
		if m.unfinished {
			continue
		}
		if !r.cluster.together(rank, peer) {
			carried = r.send(rank, peer, m.bytes, now)
		}
		out.arrives[out.sent%plan.Depth] = carried + r.delay(rank, peer)
		out.sent++
		r.schedule(peer, block)
	}
	r.advance(rank, block, now)
}

// delay is how long a flag takes between two ranks.
func (r *kernelRun) delay(rank, peer int) float64 {
	if r.cluster.together(rank, peer) {
		return r.prices.Flag * nanoseconds
	}
	return r.prices.Flight * nanoseconds
}

// inChunk returns how much of a range lies within a chunk.
func inChunk(f *gpu.Forecast, skipped, bytes int) float64 {
	return float64(max(0, min(bytes, f.ChunkBytes-skipped)))
}
