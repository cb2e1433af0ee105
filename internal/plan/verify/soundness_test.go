package verify

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/shoal/shoal/internal/plan"
)

// An interpreter runs a plan on numbers as an engine would, with one element in each slice. It
// shares nothing with the verifier.
type interpreter struct {
	*plan.Plan
	chunksPerPart int
	slices        [][]int // by sender and receiver, the slices in each chunk of that part
	inPlace       []bool
	memory        map[element]int
	links         map[ends][]int
	pass, pc      []int // by rank
}

type element struct {
	rank  int
	ref   plan.Ref
	slice int
}

const (
	premultiplier = 3
	finalFactor   = 7 // stands for an average's division
	mostSlices    = 3 * plan.Depth
)

func newInterpreter(p *plan.Plan, random *rand.Rand) *interpreter {
	ranks := len(p.Programs)
	x := &interpreter{Plan: p, chunksPerPart: p.Programs[0].ChunksPerPart, memory: map[element]int{}, links: map[ends][]int{}}
	for range ranks {
		x.slices = append(x.slices, make([]int, ranks))
		x.inPlace = append(x.inPlace, random.IntN(2) == 0)
	}
	for i := range ranks {
		for j := range i + 1 {
			x.slices[i][j] = 1 + random.IntN(mostSlices)
			x.slices[j][i] = x.slices[i][j] // as an in-place all-to-all needs
		}
	}
	return x
}

// length gives every part a length of its own, where the collective allows that.
func (x *interpreter) length(rank int, ref plan.Ref) int {
	inputs, outputs := x.Collective.Parts(len(x.Programs))
	part := ref.Index / x.chunksPerPart
	switch {
	case x.Collective == plan.AllToAll:
		return x.slices[rank][part]
	case inputs == outputs:
		return x.slices[0][0]
	case (ref.Place == plan.Input) == (inputs == 1):
		return x.slices[0][rank]
	}
	return x.slices[0][part]
}

func (x *interpreter) element(rank int, ref plan.Ref, slice int) element {
	if inputs, outputs := x.Collective.Parts(len(x.Programs)); x.inPlace[rank] {
		switch {
		case inputs == outputs:
			ref.Place = plan.Output
		case inputs < outputs && ref.Place == plan.Input:
			ref = out(rank*x.chunksPerPart + ref.Index)
		case inputs > outputs && ref.Place == plan.Output:
			ref = in(rank*x.chunksPerPart + ref.Index)
		}
	}
	return element{rank, ref, slice}
}

func initial(rank, chunk, slice int) int {
	return int(rand.NewPCG(uint64(rank<<16|chunk), uint64(slice)).Uint64() >> 24)
}

func (x *interpreter) run() error {
	ranks := len(x.Programs)
	inputs, _ := x.Collective.Parts(ranks)
	for rank := range ranks {
		for chunk := range inputs * x.chunksPerPart {
			for slice := range x.length(rank, in(chunk)) {
				x.memory[x.element(rank, in(chunk), slice)] = initial(rank, chunk, slice)
			}
		}
	}
	for channel := range x.Programs[0].Channels {
		x.pass, x.pc = make([]int, ranks), make([]int, ranks)
		for moved := true; moved; {
			moved = false
			for rank := range ranks {
				for x.advance(rank, x.Programs[rank].Channels[channel]) {
					moved = true
				}
			}
		}
		for rank, program := range x.Programs {
			if !x.finished(rank, program.Channels[channel]) {
				return errors.New("deadlock")
			}
		}
	}
	return x.checkResults()
}

func (x *interpreter) finished(rank int, channel plan.Channel) bool {
	return len(channel) == 0 || x.pass[rank] == mostSlices+channel.MaxLag()
}

func (x *interpreter) advance(rank int, channel plan.Channel) bool {
	if x.finished(rank, channel) {
		return false
	}
	step := channel[x.pc[rank]]
	slice := x.pass[rank] - step.Lag
	moves := slices.DeleteFunc(slices.Clone(step.Moves), func(m plan.Move) bool {
		return slice < 0 || slice >= x.length(rank, m.Extent())
	})
	empty := func(r plan.Ref) bool { return r.Place == plan.Wire && len(x.links[ends{r.Index, rank}]) == 0 }
	full := func(r plan.Ref) bool { return r.Place == plan.Wire && len(x.links[ends{rank, r.Index}]) == plan.Depth }
	for _, m := range moves {
		if slices.ContainsFunc(m.From, empty) || slices.ContainsFunc(m.To, full) {
			return false
		}
	}
	for _, m := range slices.Backward(moves) {
		x.move(rank, m, slice)
	}
	if x.pc[rank]++; x.pc[rank] == len(channel) {
		x.pc[rank], x.pass[rank] = 0, x.pass[rank]+1
	}
	return true
}

func (x *interpreter) move(rank int, m plan.Move, slice int) {
	sum := 0
	for _, ref := range m.From {
		switch link := (ends{ref.Index, rank}); {
		case ref.Place == plan.Wire:
			sum, x.links[link] = sum+x.links[link][0], x.links[link][1:]
		case ref.Place == plan.Input && x.Collective.Reduces():
			sum += premultiplier * x.memory[x.element(rank, ref, slice)]
		default:
			sum += x.memory[x.element(rank, ref, slice)]
		}
	}
	if m.Final {
		sum *= finalFactor
	}
	for _, ref := range m.To {
		if link := (ends{rank, ref.Index}); ref.Place == plan.Wire {
			x.links[link] = append(x.links[link], sum)
		} else {
			x.memory[x.element(rank, ref, slice)] = sum
		}
	}
}

func (x *interpreter) checkResults() error {
	_, outputs := x.Collective.Parts(len(x.Programs))
	for rank := range x.Programs {
		if (x.Collective == plan.Reduce || x.Collective == plan.Gather) && rank != x.Root {
			continue
		}
		for chunk := range outputs * x.chunksPerPart {
			for slice := range x.length(rank, out(chunk)) {
				if x.memory[x.element(rank, out(chunk), slice)] != x.expected(rank, chunk, slice) {
					return fmt.Errorf("rank %d, chunk %d, slice %d is wrong", rank, chunk, slice)
				}
			}
		}
	}
	return nil
}

func (x *interpreter) expected(rank, chunk, slice int) int {
	part, source := chunk/x.chunksPerPart, chunk%x.chunksPerPart
	if inputs, _ := x.Collective.Parts(len(x.Programs)); inputs > 1 {
		source += rank * x.chunksPerPart
	}
	if x.Collective == plan.Broadcast || x.Collective == plan.Scatter {
		return initial(x.Root, source, slice)
	} else if !x.Collective.Reduces() {
		return initial(part, source, slice)
	}
	sum := 0
	for from := range x.Programs {
		sum += initial(from, source, slice)
	}
	return sum * premultiplier * finalFactor
}

func randomPlan(random *rand.Rand) *plan.Plan {
	for {
		s := spec(plan.Collective(random.IntN(int(plan.Barrier))), plan.DDAFlat+plan.Algorithm(random.IntN(4)), 1+random.IntN(6))
		s.Root, s.Channels = random.IntN(s.Ranks), 1+random.IntN(2)
		for hosts := 1 + random.IntN(3); len(s.Hosts) < s.Ranks; {
			s.Hosts = append(s.Hosts, random.IntN(hosts))
		}
		if p, err := plan.BuildAll(s); err == nil {
			return p
		}
	}
}

func mutate(p *plan.Plan, random *rand.Rand) {
	channels := p.Programs[random.IntN(len(p.Programs))].Channels
	channel := channels[random.IntN(len(channels))]
	step, other := &channel[random.IntN(len(channel))], &channel[random.IntN(len(channel))]
	move := &step.Moves[random.IntN(len(step.Moves))]
	switch random.IntN(5) {
	case 0:
		step.Lag = random.IntN(2 * plan.Depth)
	case 1:
		*step, *other = *other, *step
	case 2:
		move.From[random.IntN(len(move.From))] = plan.Ref{Place: plan.Place(random.IntN(2)), Index: random.IntN(3)}
	case 3:
		other.Moves = append(other.Moves, copyMove(in(random.IntN(2)), out(random.IntN(3))))
	case 4:
		factor := random.IntN(plan.Depth + 2)
		for _, program := range p.Programs {
			for i := range program.Channels[0] {
				program.Channels[0][i].Lag *= factor
			}
		}
	}
}

func TestWhatIsAcceptedRunsRight(t *testing.T) {
	accepted := 0
	const trials = 6000
	for seed := range uint64(trials) {
		random := rand.New(rand.NewPCG(seed, 0))
		p := randomPlan(random)
		for range random.IntN(4) {
			mutate(p, random)
		}
		if Plan(p) != nil {
			continue
		}
		accepted++
		if err := newInterpreter(p, random).run(); err != nil {
			t.Fatalf("seed %d: %s %s was accepted, but: %v", seed, p.Name, p.Collective, err)
		}
	}
	if accepted < trials/3 || accepted > trials*9/10 {
		t.Errorf("%d of %d plans were accepted: the mutations test too little", accepted, trials)
	}
}
