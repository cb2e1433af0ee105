package gpu

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
)

type encoder struct {
	route *call.Route
	// roster is that of the channel, or nil if a peer's place in the table is its rank.
	roster   []int
	channels []kernels.ChannelRecord
	steps    []kernels.StepRecord
	operands []kernels.OperandRecord
}

// chunkBits is how many bits number the chunks of a part.
func chunkBits(p *plan.Program) int { return bits.Len(uint(p.ChunksPerPart - 1)) }

// encode returns the records that the interpreter reads.
func encode(route *call.Route, rosters [][]int) ([]byte, error) {
	c, source := encoder{route: route}, route.Program
	for i, channel := range source.Channels {
		if rosters != nil {
			c.roster = rosters[i%len(rosters)]
		}
		first := len(c.steps)
		for _, step := range channel {
			if err := c.addStep(step); err != nil {
				return nil, err
			}
		}
		c.channels = append(c.channels, kernels.ChannelRecord{
			FirstStep: uint32(len(source.Channels) + first), Steps: uint32(len(c.steps) - first), MaxLag: uint32(channel.MaxLag()),
		})
	}
	for i := range c.steps {
		c.steps[i].FirstOperand += uint32(len(c.channels) + len(c.steps))
	}
	return slices.Concat(memory.Bytes(c.channels), memory.Bytes(c.steps), memory.Bytes(c.operands)), nil
}

// addStep splits a step that is wider than a block's table. Its moves are independent, and making some
// of them sooner cannot cause a deadlock. Selection chooses no plan whose bundles this would cut.
func (c *encoder) addStep(step plan.Step) error {
	const maxSources, maxTargets = 255, 127
	seats := step.Seats()
	for i, m := range step.Moves {
		refs := slices.Concat(m.From, m.To)
		if len(m.From) > maxSources || len(m.To) > maxTargets || len(refs) > maxSources {
			return fmt.Errorf("a move with %d sources and %d targets is too wide for a GPU", len(m.From), len(m.To))
		}
		if i == 0 || int(c.steps[len(c.steps)-1].Operands)+len(refs) > kernels.MaxOperands {
			c.steps = append(c.steps, kernels.StepRecord{FirstOperand: uint32(len(c.operands)), Lag: uint16(step.Lag)})
		}
		record := &c.steps[len(c.steps)-1]
		common := kernels.OperandRecord{Move: uint8(record.Moves), Sources: uint8(len(m.From)), Targets: uint8(len(m.To))}
		common.ExtentPlace, common.ExtentIndex, common.Final = uint8(m.Extent().Place), c.index(m.Extent()), uint8(flag(m.Final))
		if slices.ContainsFunc(refs, c.packed) {
			common.Coding = kernels.InCodedMove
			if slices.ContainsFunc(m.To[:len(m.To)-1], func(to plan.Ref) bool { return !c.packed(to) }) {
				return errors.New("a compressed move on a GPU can have only its last target exact")
			}
		}
		for position, ref := range refs {
			operand := common
			operand.Position, operand.Place, operand.Index = uint8(position), uint8(ref.Place), c.index(ref)
			if seat := seats[i][position]; ref.Place == plan.Wire {
				operand.Index |= uint32(seat.Index<<8 | (seat.Count-1)<<16)
			}
			if c.packed(ref) {
				operand.Coding |= kernels.Packed
			}
			c.operands = append(c.operands, operand)
		}
		record.Moves++
		record.Operands += uint16(len(refs))
		record.Reciprocal = uint32(call.CeilDiv(1<<31, int(record.Moves)))
		if len(m.From) > 1 || m.Final {
			record.Widest = max(record.Widest, uint16(len(m.From)))
		}
	}
	return nil
}

func (c *encoder) packed(ref plan.Ref) bool {
	return c.route.Compressed && ref.Place == plan.Wire && !slices.Contains(c.route.Program.Host, ref.Index)
}

func (c *encoder) index(ref plan.Ref) uint32 {
	switch program := c.route.Program; {
	case ref.Place == plan.Wire && c.roster != nil:
		return uint32(slices.Index(c.roster, ref.Index))
	case ref.Place == plan.Wire, ref.Place == plan.Scratch:
		return uint32(ref.Index)
	default:
		return uint32(ref.Index/program.ChunksPerPart<<chunkBits(program) | ref.Index%program.ChunksPerPart)
	}
}
