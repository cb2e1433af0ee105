package bench

import "errors"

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
	for range batches {
		if err := r.barrier(); err != nil {
			return 0, err
		}
		elapsed, err := r.device.Time(batch, r.wait)
		if err != nil {
			return 0, err
		}
		microseconds += elapsed / calls
	}
	return microseconds, nil
}

func (r runner) check() (wrong int, err error) {
	var replayOn *GPU
	if r.GraphLaunches > 0 {
		replayOn = r.gpu
	}
	r.salt += uint64(r.Checks) + 1
	return r.trial.Verify(r.salt, r.Checks, r.call, r.wait, replayOn)
}
