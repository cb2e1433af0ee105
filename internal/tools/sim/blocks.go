package sim

import (
	"container/heap"
	"errors"
	"slices"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/plan"
)

// A launch is how the GPU engine has cut a call.
type launch struct{ chunkBytes, sliceBytes, slices, blocks int }

// A kernelRun takes every block of every rank through its steps, as the interpreter does. A step starts when its
// messages have come and its queues have room. Stores to the host's other GPUs hold the block until the links have
// carried them, and what is for the network leaves once the step is over. Its times are in nanoseconds.
type kernelRun struct {
	traffic
	launch
	prices   algo.StepPrices
	programs []blockProgram // by rank
	states   []blockState   // by rank, then block
	events   readySteps     // a block's next start or end, with its rank in place of a channel
	end      float64
}

// A blockProgram is a plan.Program as messages.
type blockProgram struct {
	channels [][]blockStep
	maxLags  []int
	peers    []int
}

type blockStep struct {
	lag             int
	sends, receives []message
}

// A message goes to or comes from peers[peer].
type message struct{ peer, chunks int }

type blockState struct {
	channel, pass, step int
	// queued says that the block has an event, and running that this is the end of a step.
	queued, running bool
	free            float64
	// in and out are by the index of the peer, and made when they are first needed.
	in, out []*fifo
}

// A fifo holds, for each slot, when the receiver will see its message, and when the sender will see it free.
type fifo struct {
	sent, received   int
	arrives, isEmpty [plan.Depth]float64
}

const nanoseconds = 1e3 // in a microsecond

func newBlockProgram(p *plan.Program) (b blockProgram) {
	add := func(messages []message, refs []plan.Ref) []message {
		for _, ref := range refs {
			if ref.Place != plan.Wire {
				continue
			}
			peer := slices.Index(b.peers, ref.Index)
			if peer < 0 {
				peer, b.peers = len(b.peers), append(b.peers, ref.Index)
			}
			if i := slices.IndexFunc(messages, func(m message) bool { return m.peer == peer }); i >= 0 {
				messages[i].chunks++
			} else {
				messages = append(messages, message{peer, 1})
			}
		}
		return messages
	}
	for _, channel := range p.Channels {
		steps := make([]blockStep, len(channel))
		for i, step := range channel {
			steps[i].lag = step.Lag
			for _, move := range step.Moves {
				steps[i].sends, steps[i].receives = add(steps[i].sends, move.To), add(steps[i].receives, move.From)
			}
		}
		b.channels, b.maxLags = append(b.channels, steps), append(b.maxLags, channel.MaxLag())
	}
	return b
}

// stripes returns how many blocks share the slices of a channel.
func (l launch) stripes(channels int) int { return max(1, l.blocks/channels) }

func runKernels(c *Cluster, prices algo.StepPrices, programs []blockProgram, l launch) (*kernelRun, error) {
	r := &kernelRun{traffic: newTraffic(c), launch: l, prices: prices, programs: programs, states: make([]blockState, len(programs)*l.blocks)}
	for i := range r.states {
		p := &programs[i/l.blocks]
		r.states[i] = blockState{
			channel: i % l.blocks % len(p.channels), free: prices.Start * nanoseconds,
			in: make([]*fifo, len(p.peers)), out: make([]*fifo, len(p.peers)),
		}
	}
	for i := range r.states {
		r.schedule(i/l.blocks, i%l.blocks)
	}
	for len(r.events) > 0 {
		event := heap.Pop(&r.events).(readyStep)
		if rank, block := int(event.channel), int(event.step); r.state(rank, block).running {
			r.finishStep(rank, block, event.time)
		} else {
			r.startStep(rank, block, event.time)
		}
	}
	for i := range r.states {
		if step, _ := r.current(i/l.blocks, i%l.blocks); step != nil {
			return nil, errors.New("the plan deadlocks")
		}
	}
	return r, nil
}

func (r *kernelRun) state(rank, block int) *blockState { return &r.states[rank*r.blocks+block] }

// current moves a block on to the next step that has a slice, and returns that slice's length. It returns nil at the end.
func (r *kernelRun) current(rank, block int) (_ *blockStep, bytes float64) {
	p, s := &r.programs[rank], r.state(rank, block)
	stripe, stripes := block/len(p.channels), r.stripes(len(p.channels))
	own := max(1, (r.slices-stripe+stripes-1)/stripes)
	for ; s.channel < len(p.channels); s.channel, s.pass = s.channel+r.blocks, 0 {
		for steps := p.channels[s.channel]; s.pass < own+p.maxLags[s.channel]; s.pass, s.step = s.pass+1, 0 {
			for ; s.step < len(steps); s.step++ {
				if turn := s.pass - steps[s.step].lag; turn >= 0 && turn < own {
					return &steps[s.step], float64(max(0, min(r.sliceBytes, r.chunkBytes-(stripe+turn*stripes)*r.sliceBytes)))
				}
			}
		}
	}
	return nil, 0
}

// fifos returns a block's queues from and to a peer.
func (r *kernelRun) fifos(rank, block, peer int) (in, out *fifo) {
	s := r.state(rank, block)
	if s.in[peer] == nil {
		other := r.programs[rank].peers[peer]
		theirs, back := r.state(other, block), slices.Index(r.programs[other].peers, rank)
		s.in[peer], s.out[peer] = new(fifo), new(fifo)
		theirs.in[back], theirs.out[back] = s.out[peer], s.in[peer]
	}
	return s.in[peer], s.out[peer]
}

// schedule gives an idle block the start of its next step, if all that this waits for is under way.
func (r *kernelRun) schedule(rank, block int) {
	s := r.state(rank, block)
	if s.queued {
		return
	}
	step, _ := r.current(rank, block)
	if step == nil {
		return
	}
	start := s.free
	for _, m := range step.receives {
		in, _ := r.fifos(rank, block, m.peer)
		if in.sent == in.received {
			return
		}
		start = max(start, in.arrives[in.received%plan.Depth])
	}
	for _, m := range step.sends {
		_, out := r.fifos(rank, block, m.peer)
		if out.sent-out.received == plan.Depth {
			return
		}
		start = max(start, out.isEmpty[out.sent%plan.Depth])
	}
	s.queued = true
	heap.Push(&r.events, readyStep{start, int32(rank), int32(block)})
}

func (r *kernelRun) startStep(rank, block int, now float64) {
	step, bytes := r.current(rank, block)
	now += (r.prices.Step + r.prices.Message*float64(len(step.sends))) * nanoseconds
	end, chunks := now, 0
	for _, m := range step.receives {
		chunks += m.chunks
	}
	for _, m := range step.sends {
		chunks += m.chunks
		if peer := r.programs[rank].peers[m.peer]; r.cluster.together(rank, peer) {
			end = max(end, r.send(rank, peer, float64(m.chunks)*bytes, now))
		}
	}
	if end = max(end, now+float64(chunks)*bytes/(2*r.prices.BlockRate)*nanoseconds); len(step.sends) > 0 {
		end += r.prices.Fence * nanoseconds
	}
	r.state(rank, block).running = true
	heap.Push(&r.events, readyStep{end, int32(rank), int32(block)})
}

func (r *kernelRun) finishStep(rank, block int, now float64) {
	step, bytes := r.current(rank, block)
	s, peers := r.state(rank, block), r.programs[rank].peers
	for _, m := range step.receives {
		in := s.in[m.peer]
		in.isEmpty[in.received%plan.Depth] = now + r.delay(rank, peers[m.peer])
		in.received++
		r.schedule(peers[m.peer], block)
	}
	for _, m := range step.sends {
		out, carried := s.out[m.peer], now
		if !r.cluster.together(rank, peers[m.peer]) {
			carried = r.send(rank, peers[m.peer], float64(m.chunks)*bytes, now)
		}
		out.arrives[out.sent%plan.Depth] = carried + r.delay(rank, peers[m.peer])
		out.sent++
		r.schedule(peers[m.peer], block)
	}
	s.step, s.free, s.queued, s.running = s.step+1, now, false, false
	r.end = max(r.end, now)
	r.schedule(rank, block)
}

// delay is how long a flag takes between two ranks.
func (r *kernelRun) delay(rank, peer int) float64 {
	if r.cluster.together(rank, peer) {
		return r.prices.Flag * nanoseconds
	}
	return r.prices.Flight * nanoseconds
}
