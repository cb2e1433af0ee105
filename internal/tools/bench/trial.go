package bench

import (
	"errors"

	"github.com/shoal/shoal"
)

// Trial is a workload on one rank's buffers: a pair for each call of a group.
type Trial struct {
	Workload
	Rank   int
	Device Device
	Group  []Buffers
	// Loss is nil unless the calls are compressed.
	Loss *Loss
}

// Place cuts a rank's buffers for one call from the start of two longer ones. In place, both lie in dst.
func (w Workload) Place(rank int, memory Buffers, inPlace bool) Buffers {
	input, output := w.BufferBytes()
	if !inPlace {
		return Buffers{Dst: memory.Dst.Sub(0, output), Src: memory.Src.Sub(0, input)}
	}
	within := func(length int) shoal.Buffer {
		if length == w.Bytes() {
			return memory.Dst.Sub(0, length)
		}
		return memory.Dst.Sub(rank*length, (rank+1)*length)
	}
	return Buffers{Dst: within(output), Src: within(input)}
}

// Verify adds up the wrong elements of several checks, with the salts from the given one on. With a
// GPU, it replays a graph of the call, and once more than asked: only a second replay can show data
// left over from the first.
func (t Trial) Verify(salt uint64, rounds int, call, wait func() error, replayOn *GPU) (total int, err error) {
	if replayOn != nil && rounds > 0 {
		graph, captureErr := replayOn.Capture(call)
		if captureErr != nil {
			return 0, captureErr
		}
		defer func() { err = errors.Join(err, graph.Destroy()) }()
		call, rounds = graph.Replay, rounds+1
	}
	for round := range uint64(rounds) {
		wrong, err := t.Check(salt+round, Sequence(call, wait))
		if err != nil {
			return 0, err
		}
		total += wrong
	}
	return total, nil
}

// Check loads fresh inputs, has run make the calls and wait for them, and counts the wrong elements.
func (t Trial) Check(salt uint64, run func() error) (wrong int, err error) {
	patterns, err := t.Load(salt)
	if err == nil {
		err = run()
	}
	if err != nil {
		return 0, err
	}
	err = t.eachOutput(patterns, func(part shoal.Buffer, tile []byte, of *Pattern) error {
		return t.Device.Read(part, len(tile), func(slice []byte) {
			if t.Loss != nil {
				wrong += t.Loss.compare(t.Workload, slice, tile, of.magnitudes)
			} else {
				wrong += countWrong(slice, tile, t.Type.Size())
			}
		})
	})
	return wrong, err
}

// Load fills the inputs, and the outputs with what they must not hold afterwards.
func (t Trial) Load(salt uint64) ([]Pattern, error) {
	patterns := make([]Pattern, len(t.Group))
	for i := range patterns {
		patterns[i] = generator{t.Workload, salt*uint64(len(patterns)) + uint64(i), t.Loss != nil}.pattern(t.Rank)
	}
	err := t.eachOutput(patterns, func(part shoal.Buffer, tile []byte, _ *Pattern) error { return t.Device.Fill(part, poison(tile)) })
	// In place, the input must win.
	for i, buffers := range t.Group {
		err = errors.Join(err, t.Device.Fill(buffers.Src, patterns[i].Input))
	}
	return patterns, err
}

func (t Trial) eachOutput(patterns []Pattern, visit func(part shoal.Buffer, tile []byte, of *Pattern) error) error {
	length := t.partBytes()
	for i, pattern := range patterns {
		for part, tile := range pattern.Output {
			if err := visit(t.Group[i].Dst.Sub(part*length, (part+1)*length), tile, &pattern); err != nil {
				return err
			}
		}
	}
	return nil
}

// Sequence returns a function that takes the steps in order, up to the first that fails.
func Sequence(steps ...func() error) func() error {
	return func() error {
		for _, step := range steps {
			if err := step(); err != nil {
				return err
			}
		}
		return nil
	}
}

// Repeat returns a function that takes a step n times, or until it fails.
func Repeat(n int, step func() error) func() error {
	return func() error {
		for range n {
			if err := step(); err != nil {
				return err
			}
		}
		return nil
	}
}
