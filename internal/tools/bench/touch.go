package bench

import (
	"errors"

	"github.com/shoal/shoal"
)

// line is the length of a cache line.
const line = 64

// Touched returns a call that first writes to each cache line of the host inputs, and afterwards reads
// each line of the outputs, as a program would. Otherwise peers keep an unchanged input in their caches.
func Touched(call func() error, group []Buffers) (func() error, error) {
	for _, buffers := range group {
		input, inputErr := shoal.Elements[byte](buffers.Src)
		output, outputErr := shoal.Elements[byte](buffers.Dst)
		if err := errors.Join(inputErr, outputErr); err != nil {
			return nil, err
		}
		call = (&toucher{input: input, output: output, call: call}).run
	}
	return call, nil
}

type toucher struct {
	input, output []byte
	call          func() error
	stamp, sum    byte
}

func (t *toucher) run() error {
	t.stamp++
	writeLines(t.input, t.stamp%64) // small enough to be finite in every type
	err := t.call()
	t.sum += readLines(t.output)
	return err
}

// These two have twins in bench/host/mpi/rank.c that must cost the same. Unrolled, they run at the
// cache's speed, wherever the linker puts them.

func writeLines(memory []byte, stamp byte) {
	for ; len(memory) > 8*line; memory = memory[8*line:] {
		memory[0*line], memory[1*line], memory[2*line], memory[3*line] = stamp, stamp, stamp, stamp
		memory[4*line], memory[5*line], memory[6*line], memory[7*line] = stamp, stamp, stamp, stamp
	}
	for i := 0; i < len(memory); i += line {
		memory[i] = stamp
	}
}

func readLines(memory []byte) (sum byte) {
	for ; len(memory) > 8*line; memory = memory[8*line:] {
		sum += memory[0*line] + memory[1*line] + memory[2*line] + memory[3*line] +
			memory[4*line] + memory[5*line] + memory[6*line] + memory[7*line]
	}
	for i := 0; i < len(memory); i += line {
		sum += memory[i]
	}
	return sum
}
