package verify

import (
	"cmp"
	"slices"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/order"
	"github.com/shoal/shoal/internal/plan/symbolic"
)

// A channel is one channel of every rank. Its steps are numbered rank by rank.
type channel struct {
	steps  []locatedStep
	links  []*link // in order of first use, so that the fault reported is always the same
	byEnds map[ends]*link
}

type locatedStep struct {
	*plan.Step
	at Location
}

type ends struct{ from, to int }

// A link pairs its k-th sending step with its k-th receiving step.
type link struct {
	ends
	sends, receives []int
	// sent and taken count the chunks of each message, at its two ends.
	sent, taken []int
	// messages holds the chunks of each that have been written and not yet read.
	messages [][]*symbolic.Value
}

// note adds a chunk to the step's message at one end of a link.
func note(steps, chunks *[]int, step int) {
	if len(*steps) == 0 || (*steps)[len(*steps)-1] != step {
		*steps, *chunks = append(*steps, step), append(*chunks, 0)
	}
	(*chunks)[len(*chunks)-1]++
}

// connect pairs the messages of a channel, and checks that every link ends a pass as empty as it began.
func connect(p *plan.Plan, index int) (*channel, error) {
	l := &channel{byEnds: map[ends]*link{}}
	for rank, program := range p.Programs {
		for i := range program.Channels[index] {
			l.add(locatedStep{&program.Channels[index][i], Location{rank, index, i}})
		}
	}
	for _, k := range l.links {
		switch sent, received := len(k.sends), len(k.receives); {
		case sent > received:
			return nil, l.steps[k.sends[received]].at.fault(Deadlock,
				"it sends message %d to rank %d, which receives only %d", received+1, k.to, received)
		case sent < received:
			return nil, l.steps[k.receives[sent]].at.fault(Deadlock,
				"it waits for message %d from rank %d, which sends only %d", sent+1, k.from, sent)
		}
		k.messages = make([][]*symbolic.Value, len(k.sends))
		for i, chunks := range k.sent {
			if chunks != k.taken[i] {
				return nil, l.steps[k.receives[i]].at.fault(WrongResult,
					"it takes %d chunks from message %d of rank %d, which has %d", k.taken[i], i+1, k.from, chunks)
			}
		}
	}
	return l, nil
}

func (l *channel) add(step locatedStep) {
	for _, move := range step.Moves {
		for _, ref := range move.From {
			if ref.Place == plan.Wire {
				k := l.link(ref.Index, step.at.Rank)
				note(&k.receives, &k.taken, len(l.steps))
			}
		}
		for _, ref := range move.To {
			if ref.Place == plan.Wire {
				k := l.link(step.at.Rank, ref.Index)
				note(&k.sends, &k.sent, len(l.steps))
			}
		}
	}
	l.steps = append(l.steps, step)
}

func (l *channel) link(from, to int) *link {
	k := l.byEnds[ends{from, to}]
	if k == nil {
		k = &link{ends: ends{from, to}}
		l.byEnds[k.ends], l.links = k, append(l.links, k)
	}
	return k
}

// checkProgress proves that the channel cannot deadlock, however many slices it runs on.
//
// A step on some pass waits for the step before it, for the steps that send its messages, and for
// the steps that make room on its links. Each of those lies a fixed number of passes back. If no
// wait points to a later pass, a cycle must stay within one pass, so it is enough that the waits
// within a pass have none. Messages that both ends skip, before the first slice or after a chunk's
// last, only remove waits or move them to earlier steps.
func (l *channel) checkProgress() error {
	waits := make(order.Graph, len(l.steps))
	for i, step := range l.steps {
		if step.at.Step > 0 {
			waits.Wait(i, i-1)
		}
	}
	for _, k := range l.links {
		if err := l.addLinkWaits(waits, k); err != nil {
			return err
		}
	}
	if _, cycle := waits.Sort(); cycle != nil {
		name := func(i int) string { return l.steps[i].at.String() }
		return l.steps[cycle[0]].at.fault(Deadlock, "%s", order.Describe(cycle, name))
	}
	return nil
}

func (l *channel) addLinkWaits(waits order.Graph, k *link) error {
	perPass := len(k.sends)
	delayOf := func(i int) int { return l.steps[k.receives[i]].Lag - l.steps[k.sends[i]].Lag }
	delay := delayOf(0)
	for i, send := range k.sends {
		receiver := l.steps[k.receives[i]].at
		if delayOf(i) != delay {
			return receiver.fault(WrongResult, "it lags its sender on rank %d by %d, but the link's first message "+
				"by %d, so pieces would be mixed up: make them equal", k.from, delayOf(i), delay)
		}
		if delay < 0 {
			return receiver.fault(Deadlock, "it waits for a later pass of rank %d: give it at least its sender's lag", k.from)
		}
		if delay == 0 {
			waits.Wait(k.receives[i], send)
		}
		// There is room once the message Depth before this one, sent passesBack ago, has been taken.
		passesBack := (plan.Depth - i + perPass - 1) / perPass
		if passesBack < delay {
			return l.steps[send].at.fault(Deadlock, "its link to rank %d buffers %d messages, too few for %d per pass "+
				"that are received %d passes later: reduce the lag", k.to, plan.Depth, perPass, delay)
		}
		if passesBack == delay {
			waits.Wait(send, k.receives[i-plan.Depth+passesBack*perPass])
		}
	}
	return nil
}

// sliceOrder returns an order in which the steps can act on any one slice. A rank comes to a slice
// first in its steps with the least lag.
func (l *channel) sliceOrder() []int {
	waits := make(order.Graph, len(l.steps))
	byLag := make([]int, len(l.steps))
	for i := range byLag {
		byLag[i] = i
	}
	slices.SortStableFunc(byLag, func(i, j int) int {
		return cmp.Or(l.steps[i].at.Rank-l.steps[j].at.Rank, l.steps[i].Lag-l.steps[j].Lag)
	})
	for i := 1; i < len(byLag); i++ {
		if l.steps[byLag[i]].at.Rank == l.steps[byLag[i-1]].at.Rank {
			waits.Wait(byLag[i], byLag[i-1])
		}
	}
	for _, k := range l.links {
		for i, send := range k.sends {
			waits.Wait(k.receives[i], send)
		}
	}
	sorted, _ := waits.Sort() // checkProgress has ruled out a cycle
	return sorted
}
