package msccl

import (
	"slices"

	"github.com/shoal/shoal/internal/plan/order"
)

// connectionSlots is the most messages that an MSCCL runtime buffers on a connection.
const connectionSlots = 8

// A schedule is the order among a file's steps. Steps go by their index.
type schedule struct {
	sorted []int // an order in which they can run
	// after holds the steps that each step is sure to follow. It leaves out waits for room, which
	// depend on the runtime.
	after  order.Graph
	sender []int // for each step that receives
}

type connectionID struct{ from, to, channel int }

type connection struct {
	connectionID
	sends, receives []*step
}

// schedule pairs sends with receives and proves that the file cannot deadlock.
func (f *File) schedule() (*schedule, error) {
	s := &schedule{after: make(order.Graph, len(f.steps)), sender: make([]int, len(f.steps))}
	for i, step := range f.steps {
		if step.step > 0 {
			s.after.Wait(i, i-1)
		}
		if step.depBlock != none {
			dependency, err := f.dependency(step)
			if err != nil {
				return nil, err
			}
			s.after.Wait(i, dependency.index)
		}
	}
	connections := f.connections()
	for _, c := range connections {
		if err := f.checkConnection(c); err != nil {
			return nil, err
		}
		for i, receive := range c.receives {
			s.sender[receive.index] = c.sends[i].index
			s.after.Wait(receive.index, c.sends[i].index)
		}
	}

	waits := slices.Clone(s.after)
	for _, c := range connections {
		for i := connectionSlots; i < len(c.sends); i++ {
			waits.Wait(c.sends[i].index, c.receives[i-connectionSlots].index)
		}
	}
	var cycle []int
	if s.sorted, cycle = waits.Sort(); cycle != nil {
		name := func(i int) string { return f.steps[i].String() }
		return nil, f.fault(f.steps[cycle[0]].position, "deadlock: %s", order.Describe(cycle, name))
	}
	return s, nil
}

func (f *File) dependency(s *step) (*step, error) {
	blocks := f.blocks[s.rank]
	if s.depBlock >= len(blocks) || s.depStep >= len(blocks[s.depBlock].steps) {
		return nil, f.fault(s.position, "it waits for block %d, step %d, which does not exist", s.depBlock, s.depStep)
	}
	dependency := blocks[s.depBlock].steps[s.depStep]
	if !dependency.signals {
		return nil, f.fault(s.position, "it waits for block %d, step %d, which needs hasdep=1", s.depBlock, s.depStep)
	}
	return dependency, nil
}

func (f *File) connections() []*connection {
	var list []*connection
	byID := map[connectionID]*connection{}
	find := func(id connectionID) *connection {
		if byID[id] == nil {
			byID[id] = &connection{connectionID: id}
			list = append(list, byID[id])
		}
		return byID[id]
	}
	for _, s := range f.steps {
		b := f.blockOf(s)
		if s.sends {
			c := find(connectionID{s.rank, b.send, b.channel})
			c.sends = append(c.sends, s)
		}
		if s.receives {
			c := find(connectionID{b.recv, s.rank, b.channel})
			c.receives = append(c.receives, s)
		}
	}
	return list
}

func (f *File) checkConnection(c *connection) error {
	for _, end := range [][]*step{c.sends, c.receives} {
		for _, s := range end {
			if s.block != end[0].block {
				return f.fault(s.position, "race: block %d also uses channel %d from rank %d to rank %d: "+
					"give one of them another channel", end[0].block, c.channel, c.from, c.to)
			}
		}
	}
	switch sent, received := len(c.sends), len(c.receives); {
	case sent > received:
		return f.fault(c.sends[received].position, "it sends message %d to rank %d on channel %d, "+
			"but that rank receives only %d", received+1, c.to, c.channel, received)
	case sent < received:
		return f.fault(c.receives[sent].position, "deadlock: it waits for message %d from rank %d on channel %d, "+
			"but that rank sends only %d", sent+1, c.from, c.channel, sent)
	}
	for i, receive := range c.receives {
		if send := c.sends[i]; send.count != receive.count {
			return f.fault(receive.position, "it has cnt=%d, but its sender (%s) has cnt=%d", receive.count, send, send.count)
		}
	}
	return nil
}
