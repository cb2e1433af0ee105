package bench

import (
	"errors"
	"slices"
)

// runner makes one trial's calls in the way that the sweep's options ask for.
type runner struct {
	*Sweep
	trial               Trial
	call, wait, barrier func() error
}

// time returns this rank's microseconds per call.
func (r runner) time() (microseconds float64, err error) {
	step := r.call
	if r.Touch {
		if step, err = Touched(step, r.trial.Group); err != nil {
			return 0, err
		}
	}
	if err := Sequence(Repeat(r.Warmups, step), r.wait)(); err != nil {
		return 0, err
	}
	switch r.Blocking {
	case WaitAndBarrier:
		step = Sequence(step, r.wait, r.barrier)
	case WaitOnly:
		step = Sequence(step, r.wait)
	}
	calls := float64(r.Iterations * r.GroupSize)
	batches, batch := 1, Repeat(r.Iterations, step)
	switch {
	case r.Blocking == WaitAndUntimedBarrier:
		batches, batch = r.Iterations, step
	case r.GraphLaunches > 0:
		graph, captureErr := r.gpu.Capture(batch)
		if captureErr != nil {
			return 0, captureErr
		}
		defer func() { err = errors.Join(err, graph.Destroy()) }()
		// The first replay uploads the graph.
		if err := Sequence(graph.Replay, r.wait)(); err != nil {
			return 0, err
		}
		batch, calls = Repeat(r.GraphLaunches, graph.Replay), calls*float64(r.GraphLaunches)
	}
	samples := make([]float64, r.samples(r.trial.Workload))
	for i := range len(samples) * batches {
		if err := r.barrier(); err != nil {
			return 0, err
		}
		elapsed, err := r.device.Time(batch, r.wait)
		if err != nil {
			return 0, err
		}
		samples[i/batches] += elapsed / calls
	}
	slices.Sort(samples)
	return samples[len(samples)/2], nil
}

// samples returns how many times the iterations are timed, which is an odd number. Twenty calls of 256 KiB on the host
// take less time than the scheduler may give to another thread in the middle of them. Long runs need no repeating.
func (o *Options) samples(w Workload) int {
	const most, bytesInAll = 9, 256 << 20
	if !o.Median {
		return 1
	}
	return min(most, bytesInAll/max(1, w.Bytes()*o.Iterations*o.GroupSize)) | 1
}

func (r runner) check() (wrong int, err error) {
	var replayOn *GPU
	if r.GraphLaunches > 0 {
		replayOn = r.gpu
	}
	r.salt += uint64(r.Checks) + 1
	return r.trial.Verify(r.salt, r.Checks, r.call, r.wait, replayOn)
}
