package sim

import (
	"slices"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/plan"
)

// interpreter is the model of the kernel in plan.cuh.
type interpreter struct {
	roster   []int
	channels []interpretedChannel
}

type interpretedChannel struct {
	steps  []interpretedStep
	maxLag int
}

// An interpretedStep counts chunks in place of its messages' bytes.
type interpretedStep struct {
	lag             int
	sends, receives []message
}

func newInterpreter(p *plan.Program) *interpreter {
	k := &interpreter{}
	for _, channel := range p.Channels {
		steps := make([]interpretedStep, len(channel))
		for i, step := range channel {
			steps[i].lag = step.Lag
			for _, move := range step.Moves {
				steps[i].sends, steps[i].receives = k.add(steps[i].sends, move.To), k.add(steps[i].receives, move.From)
			}
		}
		k.channels = append(k.channels, interpretedChannel{steps, channel.MaxLag()})
	}
	return k
}

func (k *interpreter) add(messages []message, refs []plan.Ref) []message {
	for _, ref := range refs {
		if ref.Place != plan.Wire {
			continue
		}
		peer := slices.Index(k.roster, ref.Index)
		if peer < 0 {
			peer, k.roster = len(k.roster), append(k.roster, ref.Index)
		}
		if i := slices.IndexFunc(messages, func(m message) bool { return m.peer == peer }); i >= 0 {
			messages[i].bytes++
		} else {
			messages = append(messages, message{peer: peer, bytes: 1})
		}
	}
	return messages
}

func (k *interpreter) peers() []int { return k.roster }

func (k *interpreter) lag() (most int) {
	for _, channel := range k.channels {
		most = max(most, channel.maxLag)
	}
	return most
}

func (k *interpreter) stripes(f *gpu.Forecast) int { return max(1, f.Blocks/len(k.channels)) }

func (k *interpreter) steps(f *gpu.Forecast) (count int) {
	for _, channel := range k.channels {
		count += len(channel.steps) * k.stripes(f)
	}
	return count
}

// next gives a block one channel, or several in turn where blocks are few.
func (k *interpreter) next(f *gpu.Forecast, block int, at *cursor, s *blockStep) bool {
	first, stripe, stripes := block%len(k.channels), block/len(k.channels), k.stripes(f)
	own := max(1, min(f.Passes, call.CeilDiv(call.CeilDiv(f.ChunkBytes, f.SliceBytes)-stripe, stripes)))
	for ; first+at.turn*f.Blocks < len(k.channels); at.turn, at.pass = at.turn+1, 0 {
		for channel := &k.channels[first+at.turn*f.Blocks]; at.pass < own+channel.maxLag; at.pass, at.step = at.pass+1, 0 {
			for at.step < len(channel.steps) {
				step := &channel.steps[at.step]
				if at.step++; at.pass >= step.lag && at.pass-step.lag < own {
					step.describe(s, inChunk(f, (stripe+(at.pass-step.lag)*stripes)*f.SliceBytes, f.SliceBytes))
					return true
				}
			}
		}
	}
	return false
}

func (step *interpretedStep) describe(s *blockStep, sliceBytes float64) {
	s.sends, s.receives = append(s.sends, step.sends...), append(s.receives, step.receives...)
	for _, messages := range [][]message{s.sends, s.receives} {
		for i := range messages {
			messages[i].bytes *= sliceBytes
			s.moved += messages[i].bytes / 2
		}
	}
}
