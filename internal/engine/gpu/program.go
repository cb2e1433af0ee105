package gpu

import (
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
)

// program is an encoded plan.Program in the engine's pinned memory.
type program struct {
	offset, bytes int
	// installed says that it has been copied to the device. A copy inside a graph does not count: the
	// graph may never run.
	installed bool
	capture   uint64
}

// install makes sure that the route's program is on the device for later work on the stream.
func (e *Engine) install(route *call.Route, o *order) (address driver.Ptr, records int, err error) {
	p, ok := route.Compiled.(*program)
	if !ok {
		code, err := encode(route.Program)
		if err != nil {
			return 0, 0, err
		}
		if e.programsUsed+len(code) > programBytes {
			return 0, 0, fmt.Errorf("the communicator's plans need more than %d bytes on the GPU; use fewer or "+
				"smaller MSCCL files", programBytes)
		}
		p = &program{offset: e.programsUsed, bytes: len(code)}
		e.programsUsed += copy(e.pinned.pinned[statusBytes+p.offset:], code)
		route.Compiled = p
	}
	address = e.at(e.sections.programs + p.offset)
	if !p.installed && (o.capture == 0 || o.capture != p.capture) {
		if err := e.device.Copy(address, e.pinned.address+uintptr(statusBytes+p.offset), p.bytes, o.stream); err != nil {
			return 0, 0, err
		}
		p.installed, p.capture = o.capture == 0, o.capture
	}
	return address, p.bytes / kernels.RecordBytes, nil
}

type encoder struct {
	slices   int
	lanes    []kernels.LaneRecord
	steps    []kernels.StepRecord
	operands []kernels.OperandRecord
}

func encode(source *plan.Program) ([]byte, error) {
	c := encoder{slices: source.ChunksPerPart}
	for _, lane := range source.Channels {
		first := len(c.steps)
		for _, step := range lane {
			if err := c.addStep(step); err != nil {
				return nil, err
			}
		}
		c.lanes = append(c.lanes, kernels.LaneRecord{
			FirstStep: uint32(len(source.Channels) + first), Steps: uint32(len(c.steps) - first), MaxLag: uint32(lane.MaxLag()),
		})
	}
	for i := range c.steps {
		c.steps[i].FirstOperand += uint32(len(c.lanes) + len(c.steps))
	}
	return slices.Concat(memory.Bytes(c.lanes), memory.Bytes(c.steps), memory.Bytes(c.operands)), nil
}

// addStep splits a step that is wider than a block's table. Its moves are independent, and making some
// of them sooner cannot cause a deadlock.
func (c *encoder) addStep(step plan.Step) error {
	const maxSources, maxTargets = 255, 127
	for i, m := range step.Moves {
		refs := slices.Concat(m.From, m.To)
		if len(m.From) > maxSources || len(m.To) > maxTargets || len(refs) > maxSources {
			return fmt.Errorf("a move with %d sources and %d targets is too wide for a GPU", len(m.From), len(m.To))
		}
		if i == 0 || int(c.steps[len(c.steps)-1].Operands)+len(refs) > kernels.MaxOperands {
			c.steps = append(c.steps, kernels.StepRecord{FirstOperand: uint32(len(c.operands)), Lag: uint16(step.Lag)})
		}
		record := &c.steps[len(c.steps)-1]
		common := kernels.OperandRecord{Move: record.Moves, Sources: uint8(len(m.From)), Targets: uint8(len(m.To))}
		common.ExtentPlace, common.ExtentPart, common.ExtentSlice = c.locate(m.Extent())
		if m.Final {
			common.Final = 1
		}
		for position, ref := range refs {
			operand := common
			operand.Position = uint8(position)
			operand.Place, operand.Part, operand.Slice = c.locate(ref)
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

func (c *encoder) locate(ref plan.Ref) (place, part uint8, slice uint16) {
	switch ref.Place {
	case plan.Wire:
		return uint8(ref.Place), uint8(ref.Index), 0
	case plan.Scratch:
		return uint8(ref.Place), 0, uint16(ref.Index)
	default:
		return uint8(ref.Place), uint8(ref.Index / c.slices), uint16(ref.Index % c.slices)
	}
}
