package sim

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/plan"
)

// maxMessages keeps a flow within about 1 GiB.
const maxMessages = 80 << 20

// A flow is what one slice goes through in a plan: steps, and the messages between them. It is far smaller than
// the programs, which it takes one at a time.
type flow struct {
	ranks int
	// shape is a program, for what all of them have in common.
	shape    *plan.Program
	channels []flowChannel
	messages int
}

// A flowChannel numbers the steps of a channel rank by rank, in the order in which a slice comes to them.
type flowChannel struct {
	steps []flowStep
	// sends and receives hold peers, in the order of the steps. Once paired, sends holds the steps that receive.
	sends, receives []int32
}

// A flowStep counts the chunks that it sends and receives, and the messages that the former make.
type flowStep struct {
	rank, firstSend, sends, receives, messages int32
}

func newFlow(ranks int, programOf func(rank int) (*plan.Program, error)) (*flow, error) {
	f := &flow{ranks: ranks}
	for rank := range ranks {
		program, err := programOf(rank)
		if err != nil {
			return nil, err
		}
		if rank == 0 {
			f.shape, f.channels = program, make([]flowChannel, len(program.Channels))
		}
		for i, channel := range program.Channels {
			f.messages += f.channels[i].add(rank, channel, program.Bundle > 1)
		}
		if rank >= ranks/16 && f.messages/(rank+1)*ranks > maxMessages {
			return nil, fmt.Errorf("the plan has more than %d million messages: use fewer hosts or channels, or another algorithm", maxMessages>>20)
		}
	}
	cursors := make([]int32, ranks*ranks)
	for i := range f.channels {
		f.channels[i].pair(ranks, cursors)
	}
	return f, nil
}

func (l *flowChannel) add(rank int, channel plan.Channel, bundled bool) (chunks int) {
	peers := func(list []int32, refs []plan.Ref) []int32 {
		for _, ref := range refs {
			if ref.Place == plan.Wire {
				list = append(list, int32(ref.Index))
			}
		}
		return list
	}
	before := len(l.sends)
	for _, step := range slices.SortedStableFunc(slices.Values(channel), func(a, b plan.Step) int { return cmp.Compare(a.Lag, b.Lag) }) {
		sends, receives := len(l.sends), len(l.receives)
		for _, move := range step.Moves {
			l.sends, l.receives = peers(l.sends, move.To), peers(l.receives, move.From)
		}
		messages := l.sends[sends:]
		if bundled {
			messages = slices.Compact(slices.Sorted(slices.Values(messages)))
		}
		l.steps = append(l.steps, flowStep{
			int32(rank), int32(sends), int32(len(l.sends) - sends), int32(len(l.receives) - receives), int32(len(messages)),
		})
	}
	return len(l.sends) - before
}

// pair matches the k-th send on each link with its k-th receive, by a counting sort of the receives.
func (l *flowChannel) pair(ranks int, cursors []int32) {
	eachReceive := func(visit func(link int, step int32)) {
		next := 0
		for i, step := range l.steps {
			for _, from := range l.receives[next : next+int(step.receives)] {
				visit(int(from)*ranks+int(step.rank), int32(i))
			}
			next += int(step.receives)
		}
	}
	clear(cursors)
	eachReceive(func(link int, _ int32) { cursors[link]++ })
	for link := 1; link < len(cursors); link++ {
		cursors[link] += cursors[link-1]
	}
	// Filling each link's range from its end leaves the receives in reverse, and the cursor at the last one.
	receivers := make([]int32, len(l.receives))
	eachReceive(func(link int, step int32) {
		cursors[link]--
		receivers[cursors[link]] = step
	})
	for _, step := range slices.Backward(l.steps) {
		for i := step.firstSend; i < step.firstSend+step.sends; i++ {
			link := int(step.rank)*ranks + int(l.sends[i])
			l.sends[i] = receivers[cursors[link]]
			cursors[link]++
		}
	}
	l.receives = nil
}
