package sim

import (
	"container/heap"
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/plan"
)

// Profile is what a plan asks of a cluster, whatever the size. Times are in nanoseconds for each byte of a chunk.
type Profile struct {
	collective           plan.Collective
	ranks, chunksPerPart int
	// sliceBytes is how much of a chunk all the blocks of a channel move at once.
	sliceBytes [plan.NumProtocols]float64
	// chain is the longest sequence of things that wait for each other.
	chain chain
	// passage is the time that one slice of every chunk takes to get through, queueing for shared links.
	passage float64
	// busiest is the link of each tier that is occupied longest.
	busiest [tiers]occupation
}

type chain struct{ hops, networkHops, messages int32 }

type occupation struct {
	link string
	time float64
}

// Profile runs a built-in plan.
func (c *Cluster) Profile(spec plan.Spec) (*Profile, error) {
	return c.profile(spec.Collective, spec.Algorithm, func(rank int) (*plan.Program, error) { return plan.Build(spec, rank) })
}

// ProfileOf runs a plan that has passed the verifier.
func (c *Cluster) ProfileOf(p *plan.Plan) (*Profile, error) {
	if len(p.Programs) != c.Ranks() {
		return nil, fmt.Errorf("the plan is for %d ranks, but the cluster has %d: change --hosts or --gpus", len(p.Programs), c.Ranks())
	}
	return c.profile(p.Collective, plan.AnyAlgorithm, func(rank int) (*plan.Program, error) { return p.Programs[rank], nil })
}

func (c *Cluster) profile(collective plan.Collective, algorithm plan.Algorithm, programOf func(rank int) (*plan.Program, error)) (*Profile, error) {
	f, err := newFlow(c.Ranks(), programOf)
	if err != nil {
		return nil, err
	}
	r := newRun(c, f)
	if !r.finish() {
		return nil, errors.New("the plan deadlocks")
	}
	p := &Profile{collective: collective, ranks: f.ranks, chunksPerPart: f.shape.ChunksPerPart, chain: r.longest, passage: r.end}
	p.sliceBytes, p.busiest = c.sliceBytes(algorithm, f.shape), r.busiest()
	return p, nil
}

// A run makes each step as soon as its messages have come, in the order of time over all ranks and channels.
type run struct {
	traffic
	flow   *flow
	states [][]stepState // by channel
	ready  readySteps

	end     float64
	longest chain
}

type stepState struct {
	time    float64
	chain   chain
	waiting int32
}

func newRun(c *Cluster, f *flow) *run {
	r := &run{traffic: newTraffic(c), flow: f}
	for number, channel := range f.channels {
		states := make([]stepState, len(channel.steps))
		for i, step := range channel.steps {
			if states[i].waiting = step.receives; i > 0 && channel.steps[i-1].rank == step.rank {
				states[i].waiting++
			}
			if states[i].waiting == 0 {
				r.ready = append(r.ready, readyStep{0, int32(number), int32(i)})
			}
		}
		r.states = append(r.states, states)
	}
	return r
}

// finish reports whether every step could be made.
func (r *run) finish() bool {
	left := 0
	for _, channel := range r.flow.channels {
		left += len(channel.steps)
	}
	for ; len(r.ready) > 0; left-- {
		r.make(heap.Pop(&r.ready).(readyStep))
	}
	return left == 0
}

func (r *run) make(at readyStep) {
	c, channel := r.cluster, &r.flow.channels[at.channel]
	step, state := channel.steps[at.step], r.states[at.channel][at.step]
	state.chain.messages += step.messages
	if r.end = max(r.end, state.time); state.chain.weight() > r.longest.weight() {
		r.longest = state.chain
	}
	for _, receiver := range channel.sends[step.firstSend : step.firstSend+step.sends] {
		peer, longer := int(channel.steps[receiver].rank), state.chain
		if c.together(int(step.rank), peer) {
			longer.hops++
		} else {
			longer.networkHops++
		}
		r.satisfy(at.channel, receiver, r.send(int(step.rank), peer, 1, state.time), longer)
	}
	if next := at.step + 1; int(next) < len(channel.steps) && channel.steps[next].rank == step.rank {
		r.satisfy(at.channel, next, state.time, state.chain)
	}
}

func (r *run) satisfy(channel, step int32, time float64, after chain) {
	s := &r.states[channel][step]
	if s.time = max(s.time, time); after.weight() > s.chain.weight() {
		s.chain = after
	}
	if s.waiting--; s.waiting == 0 {
		heap.Push(&r.ready, readyStep{s.time, channel, step})
	}
}

// weight compares chains by the figures that hold before any calibration.
func (c chain) weight() float64 {
	return float64(c.hops)*typicalHop + float64(c.networkHops)*typicalNetworkHop + float64(c.messages)*algo.GPUMessage
}

type readyStep struct {
	time          float64
	channel, step int32
}

// readySteps is a heap.Interface, earliest first.
type readySteps []readyStep

func (s readySteps) Len() int           { return len(s) }
func (s readySteps) Less(i, j int) bool { return s[i].time < s[j].time }
func (s readySteps) Swap(i, j int)      { s[i], s[j] = s[j], s[i] }
func (s *readySteps) Push(step any)     { *s = append(*s, step.(readyStep)) }

func (s *readySteps) Pop() any {
	last := (*s)[len(*s)-1]
	*s = (*s)[:len(*s)-1]
	return last
}
