package host

import (
	"slices"

	"github.com/shoal/shoal/internal/quant"
)

// code makes a move of a plan whose wires between hosts are compressed, if it has such a wire. The result is encoded
// once, and other targets get what that decodes to, so that all ranks end with the same bits.
func (v *mover) code(t *Task, m *move, bytes int) {
	coder, count := t.engine.newCoder(), bytes/t.Type.Size()
	coder.Reset(t.Format(), t.Type)
	terms := coder.terms[:len(m.from)]
	for i := range terms {
		terms[i] = quant.Operand{Data: v.sources[i], Packed: m.from[i].packed}
	}
	first := max(0, slices.IndexFunc(m.to, func(o operand) bool { return o.packed }))
	result := quant.Operand{Data: v.targets[first], Packed: m.to[first].packed}
	if m.reduces {
		coder.Sum(result, terms, count, m.divisor(t))
	} else {
		coder.Convert(result, terms[0], count)
	}
	clear(terms)
	for i := 1; i <= len(m.to); i++ { // the slot that holds the result leaves last
		at := (first + i) % len(m.to)
		o, data := &m.to[at], result.Data
		switch {
		case o.packed != result.Packed:
			data = v.targets[at]
			coder.Convert(quant.Elements(data), result, count)
		case o.link == nil && at != first:
			t.deliver(v.targets[at], data, bytes)
		}
		if o.link != nil {
			t.send(o.peer, o.link, t.messageOf(o, bytes), data)
		}
	}
}
