package main

import (
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/tools/bench"
)

// hostLink is what plain copies reach between the GPU and pinned host memory.
type hostLink struct {
	// These are for one direction at a time.
	WriteRate float64 `json:"write_gbps"`
	ReadRate  float64 `json:"read_gbps"`
	// These are for an all-reduce's bytes, in both directions at once.
	Written      int64   `json:"written_bytes"`
	Read         int64   `json:"read_bytes"`
	Microseconds float64 `json:"time_us"`
}

// hostCopies counts copies of the largest size, to host memory and from it.
type hostCopies struct{ Writes, Reads int64 }

// allReduceCopies is the traffic of a two-shot all-reduce, summed over the ranks, which share one link. Each writes the
// other ranks' chunks of its input and its own of the result. It reads the others' terms of its chunk, and their results.
func allReduceCopies(ranks int64) hostCopies {
	return hostCopies{Writes: ranks, Reads: 2 * (ranks - 1)}
}

func (m *match) measureHostCopies() error {
	if !m.hostFloor {
		return nil
	}
	const alone = 4
	both := allReduceCopies(int64(m.result.Ranks))
	var times [3]float64
	for i, copies := range [...]hostCopies{{Writes: alone}, {Reads: alone}, both} {
		copied, err := m.ask(request{Verb: verbCopyThroughHost, Copies: copies})
		if err != nil {
			return fmt.Errorf("time copies through host memory: %w", err)
		}
		times[i] = copied.Microseconds
	}
	bytes := int64(m.workloads[largest(m.workloads)].Bytes())
	m.result.Host = &hostLink{
		WriteRate: float64(alone*bytes) / times[0] / 1e3, ReadRate: float64(alone*bytes) / times[1] / 1e3,
		Written: both.Writes * bytes, Read: both.Reads * bytes, Microseconds: times[2],
	}
	return nil
}

// timeHostCopies writes on the timed stream and reads on a second, which starts and ends with it.
func (r *rank) timeHostCopies(copies hostCopies) (elapsed float64, err error) {
	device, writing, bytes := r.gpu.Driver, r.gpu.Stream, r.maxBytes()
	host, err := memory.MapPrivate(2 * bytes)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, memory.Unmap(host)) }()
	pinned, err := device.Pin(host)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, device.Unpin(host)) }()
	reading, err := device.NewStream(true)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, device.DestroyStream(reading)) }()
	event, err := device.NewEvent(false)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, device.DestroyEvent(event)) }()

	return r.timeBest(bench.Sequence(
		func() error { return errors.Join(device.Record(event, writing), device.Follow(reading, event)) },
		bench.Repeat(int(copies.Reads), func() error { return device.Copy(r.ordinary.Dst.Pointer(), pinned+uintptr(bytes), bytes, reading) }),
		bench.Repeat(int(copies.Writes), func() error { return device.Copy(pinned, r.ordinary.Src.Pointer(), bytes, writing) }),
		func() error { return errors.Join(device.Record(event, reading), device.Follow(writing, event)) },
	))
}
