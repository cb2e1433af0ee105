// Package symbolic says what a collective must deliver, and tracks what a chunk holds in terms of
// the ranks' inputs. The verifiers of plans and of MSCCL files both compute with it.
package symbolic

import (
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/plan"
)

// Call is a collective whose parts are cut into ChunksPerPart chunks.
type Call struct {
	Collective                 plan.Collective
	Ranks, Root, ChunksPerPart int
}

// Everyone stands for all ranks as the source of a reduction's result.
const Everyone = -1

// Chunks returns the length of the input or the output buffer on a rank that has it.
func (c Call) Chunks(buffer plan.Place) int {
	input, output := c.Collective.Parts(c.Ranks)
	if buffer == plan.Input {
		return input * c.ChunksPerPart
	}
	return output * c.ChunksPerPart
}

// Has reports whether the rank has the input or the output buffer.
func (c Call) Has(rank int, buffer plan.Place) bool {
	if !c.Collective.Rooted() || rank == c.Root {
		return true
	}
	fromRoot := c.Collective == plan.Broadcast || c.Collective == plan.Scatter
	return fromRoot == (buffer == plan.Output)
}

// InPlace returns the one name of the memory that ref names in an in-place call: an input chunk
// that coincides with an output chunk goes by the latter's name.
func (c Call) InPlace(rank int, ref plan.Ref) plan.Ref {
	if ref.Place != plan.Input {
		return ref
	}
	chunk := ref.Index
	switch inputs, outputs := c.Chunks(plan.Input), c.Chunks(plan.Output); {
	case inputs < outputs:
		chunk += rank * c.ChunksPerPart
	case inputs > outputs:
		if chunk/c.ChunksPerPart != rank {
			return ref
		}
		chunk %= c.ChunksPerPart
	}
	return plan.Ref{Place: plan.Output, Index: chunk}
}

// Source returns the input chunk that an output chunk of the rank must hold, and whose it is.
func (c Call) Source(rank, output int) (from, input int) {
	input = output % c.ChunksPerPart
	if c.Chunks(plan.Input) > c.ChunksPerPart {
		input += rank * c.ChunksPerPart
	}
	switch {
	case c.Collective.Reduces():
		return Everyone, input
	case c.Collective == plan.Broadcast || c.Collective == plan.Scatter:
		return c.Root, input
	}
	return output / c.ChunksPerPart, input
}

// Belongs checks that v is all or part of what an output chunk of the rank must hold.
func (c Call) Belongs(v *Value, rank, output int) error {
	from, input := c.Source(rank, output)
	switch {
	case from == Everyone && v.Chunk != input:
		return fmt.Errorf("output chunk %d gets input chunk %d, but must get input chunk %d", output, v.Chunk, input)
	case from != Everyone && (v.Chunk != input || v.Lowest != from):
		return fmt.Errorf("output chunk %d gets input chunk %d of rank %d, but must get input chunk %d of rank %d",
			output, v.Chunk, v.Lowest, input, from)
	}
	return nil
}

// Delivered checks that v, which is nil if nothing was written, is what an output chunk must hold.
func (c Call) Delivered(v *Value, rank, output int) error {
	if v == nil {
		return fmt.Errorf("output chunk %d is never written", output)
	}
	if err := c.Belongs(v, rank, output); err != nil || !c.Collective.Reduces() || c.Complete(v) {
		return err
	}
	missing := 0
	for v.includes(missing) {
		missing++
	}
	return fmt.Errorf("output chunk %d lacks the contribution of rank %d", output, missing)
}

// Complete reports whether v holds every rank's contribution.
func (c Call) Complete(v *Value) bool { return v.count == c.Ranks }

// Reduce returns the result of adding the operands in order, rounding once. If final is set, an
// average is divided before it is rounded.
func (c Call) Reduce(operands []*Value, final bool) (*Value, error) {
	if len(operands) == 1 && !final {
		return operands[0], nil
	}
	if !c.Collective.Reduces() {
		return nil, fmt.Errorf("it reduces, but %s only copies", c.Collective)
	}
	sum, err := add(operands)
	switch {
	case err != nil || !final:
		return sum, err
	case operands[0].Divided:
		return nil, errors.New("it is marked final, but so was an earlier move: an average would be divided twice")
	case !c.Complete(sum):
		return nil, fmt.Errorf("it is marked final, but its sum holds only %d of %d contributions", sum.count, c.Ranks)
	}
	sum.Divided = true
	return sum, nil
}
