package host

import (
	"slices"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

// program is a plan.Program bound to an engine's links. The host needs no synchronisation between
// the moves of a step, so a channel is just a list of moves.
type program struct {
	channels []channel
	// scratch holds each worker's chunks, one slice each.
	scratch []byte
}

type channel struct {
	moves  []move
	maxLag int
}

type move struct {
	from, to []operand
	extent   operand
	lag      int
	// reduces is false for a plain copy, whose bits pass through untouched.
	reduces, final bool
	// coded says that some of its wires are compressed.
	coded bool
	// The source numbered lands is a direct link, whose data can go straight to the target in memory.
	direct  transport.DirectLink
	lands   int
	landing *operand
	// written counts the targets that a reduction writes. The rest are direct links, and send from the last of
	// those, which is in memory.
	written int
}

type operand struct {
	place       plan.Place
	part, chunk int // chunk counts within the part, or within Scratch
	peer        int
	link        transport.Link
	seat        plan.Seat
	packed      bool
}

func (e *Engine) compile(route *call.Route) *program {
	if compiled, ok := route.Compiled.(*program); ok {
		return compiled
	}
	source := route.Program
	p := &program{channels: make([]channel, len(source.Channels))}
	p.scratch = make([]byte, min(len(p.channels), Workers)*source.Scratch*ScratchSliceBytes)
	for i, steps := range source.Channels {
		bind := func(refs ...plan.Ref) []operand { return e.bind(refs, source.ChunksPerPart, i%Workers) }
		p.channels[i].maxLag = steps.MaxLag()
		for _, step := range steps {
			seats := step.Seats()
			for j, m := range step.Moves {
				bound := move{
					from: bind(m.From...), to: bind(m.To...), extent: bind(m.Extent())[0],
					lag: step.Lag, reduces: len(m.From) > 1 || m.Final, final: m.Final,
				}
				bound.describeWires(route, seats[j])
				bound.spareCopies()
				p.channels[i].moves = append(p.channels[i].moves, bound)
			}
		}
	}
	route.Compiled = p
	return p
}

// describeWires takes the seats of the sources and then of the targets.
func (m *move) describeWires(route *call.Route, seats []plan.Seat) {
	for _, operands := range [][]operand{m.from, m.to} {
		for i := range operands {
			o := &operands[i]
			o.seat, seats = seats[0], seats[1:]
			o.packed = route.Compressed && o.link != nil && !slices.Contains(route.Program.Host, o.peer)
			m.coded = m.coded || o.packed
		}
	}
}

func (m *move) divisor(t *Task) int {
	if m.final {
		return t.Divisor(t.engine.Size)
	}
	return 0
}

// spareCopies lets direct links use the move's target in memory, if it has one, in place of their slots.
func (m *move) spareCopies() {
	m.written = len(m.to)
	kept := slices.IndexFunc(m.to, func(o operand) bool { return o.link == nil })
	switch {
	case kept < 0 || m.coded:
	case m.reduces:
		direct := slices.DeleteFunc(slices.Clone(m.to), func(o operand) bool { return !o.isDirect() })
		inMemory := m.to[kept]
		slots := slices.DeleteFunc(m.to, func(o operand) bool { return o.link == nil || o.isDirect() })
		m.to = slices.Concat(slots, []operand{inMemory}, direct)
		m.written -= len(direct)
		if !slices.ContainsFunc(m.from, func(o operand) bool { return o.place == inMemory.place }) {
			m.land(&m.to[m.written-1])
		}
	default:
		m.land(&m.to[kept])
	}
}

func (m *move) land(target *operand) {
	if m.lands = slices.IndexFunc(m.from, operand.isDirect); m.lands >= 0 {
		m.direct, m.landing = m.from[m.lands].link.(transport.DirectLink), target
	}
}

func (o operand) bundled() bool { return o.seat.Count > 1 }

func (o operand) isDirect() bool {
	_, direct := o.link.(transport.DirectLink)
	return direct && !o.bundled()
}

func (e *Engine) bind(refs []plan.Ref, chunksPerPart, worker int) []operand {
	operands := make([]operand, len(refs))
	for i, ref := range refs {
		switch ref.Place {
		case plan.Wire:
			operands[i] = operand{place: plan.Wire, peer: ref.Index, link: e.Transport.Link(ref.Index, worker)}
		case plan.Scratch:
			operands[i] = operand{place: plan.Scratch, chunk: ref.Index}
		default:
			operands[i] = operand{place: ref.Place, part: ref.Index / chunksPerPart, chunk: ref.Index % chunksPerPart}
		}
	}
	return operands
}
