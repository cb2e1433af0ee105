package gpu

import (
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
)

// program is the engine's form of a plan.Program.
type program struct {
	channels []channelPeers
	// These place its code in the pinned memory, once it has been launched.
	offset, bytes int
	// installed says that it has been copied to the device. A copy inside a graph does not count: the
	// graph may never run.
	installed bool
	capture   uint64
}

type channelPeers struct{ send, receive conn.Peers }

// compiled needs the engine's lock.
func compiled(route *call.Route) *program {
	if p, ok := route.Compiled.(*program); ok {
		return p
	}
	p := &program{channels: make([]channelPeers, len(route.Program.Channels))}
	for i, channel := range route.Program.Channels {
		for _, step := range channel {
			for _, move := range step.Moves {
				p.channels[i].send |= wiresOf(move.To)
				p.channels[i].receive |= wiresOf(move.From)
			}
		}
	}
	route.Compiled = p
	return p
}

func wiresOf(refs []plan.Ref) (peers conn.Peers) {
	for _, ref := range refs {
		if ref.Place == plan.Wire {
			peers |= conn.Only(ref.Index)
		}
	}
	return peers
}

// install makes sure that the route's program is on the device for later work on the stream.
func (e *Engine) install(route *call.Route, o *order) (address driver.Ptr, records int, err error) {
	p := compiled(route)
	if p.bytes == 0 {
		code, err := encode(route.Program)
		if err != nil {
			return 0, 0, err
		}
		if e.programsUsed+len(code) > programBytes {
			return 0, 0, fmt.Errorf("the communicator's plans need more than %d bytes on the GPU; use fewer or "+
				"smaller MSCCL files", programBytes)
		}
		p.offset, p.bytes = e.programsUsed, len(code)
		e.programsUsed += copy(e.pinned.Host[statusBytes+p.offset:], code)
	}
	address = e.state.programs + uintptr(p.offset)
	if !p.installed && (o.capture == 0 || o.capture != p.capture) {
		if err := e.device.Copy(address, e.pinned.Address+uintptr(statusBytes+p.offset), p.bytes, o.stream); err != nil {
			return 0, 0, err
		}
		p.installed, p.capture = o.capture == 0, o.capture
	}
	return address, p.bytes / kernels.RecordBytes, nil
}

type encoder struct {
	chunks   int
	channels []kernels.ChannelRecord
	steps    []kernels.StepRecord
	operands []kernels.OperandRecord
}

func encode(source *plan.Program) ([]byte, error) {
	c := encoder{chunks: source.ChunksPerPart}
	for _, channel := range source.Channels {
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
		common := kernels.OperandRecord{Move: record.Moves, Sources: uint8(len(m.From)), Targets: uint8(len(m.To))}
		common.ExtentPlace, common.ExtentPart, common.ExtentChunk = c.locate(m.Extent())
		if m.Final {
			common.Final = 1
		}
		for position, ref := range refs {
			operand := common
			operand.Position = uint8(position)
			operand.Place, operand.Part, operand.Chunk = c.locate(ref)
			if seat := seats[i][position]; ref.Place == plan.Wire {
				operand.Chunk = uint16(seat.Index | (seat.Count-1)<<8)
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

func (c *encoder) locate(ref plan.Ref) (place, part uint8, chunk uint16) {
	switch ref.Place {
	case plan.Wire:
		return uint8(ref.Place), uint8(ref.Index), 0
	case plan.Scratch:
		return uint8(ref.Place), 0, uint16(ref.Index)
	default:
		return uint8(ref.Place), uint8(ref.Index / c.chunks), uint16(ref.Index % c.chunks)
	}
}
