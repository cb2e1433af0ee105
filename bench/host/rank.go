package main

import (
	"context"
	"errors"
	"runtime"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tools/bench"
)

// shoalRank is Shoal's twin of mpi/rank.c.
type shoalRank struct {
	library bench.Shoal
	// slots holds a trial for each set of buffers that a slot's calls use in turn.
	slots map[int64][]bench.Trial
	turn  int
}

const lineBytes = 64

func serveShoal(ctx context.Context) error {
	s, err := parseSettings()
	if err != nil {
		return err
	}
	comm, err := shoal.Init(ctx)
	if err != nil {
		return err
	}
	r := shoalRank{library: bench.Shoal{Comm: comm, Options: bench.Pin(s.Algorithm, s.Protocol)}, slots: map[int64][]bench.Trial{}}
	err = contest.Serve(comm.Rank(), func(request request) (contest.Outcome, error) {
		switch request.Verb {
		case verbPrepare:
			return r.prepare(ctx, request)
		case verbTime:
			return r.time(ctx, r.slots[request.Slot], request)
		default:
			return r.check(ctx, r.slots[request.Slot], uint64(request.Salt))
		}
	})
	return errors.Join(err, comm.Close())
}

func (r *shoalRank) prepare(ctx context.Context, request request) (contest.Outcome, error) {
	rank, w, offset := r.library.Comm.Rank(), request.workload(r.library.Comm.Size()), int(request.OffsetBytes)
	// MPI's broadcast has one buffer on the root, so Shoal's gets the same work.
	inPlace := request.InPlace != 0 || w.Collective == plan.Broadcast && rank == w.Root
	trials := make([]bench.Trial, request.Buffers)
	for i := range trials {
		memory, err := bench.AllocBuffers(w.Bytes(), func(bytes int) (shoal.Buffer, error) {
			buffer, err := bench.Host{}.Alloc(call.RoundUp(offset+bytes, lineBytes)) // Go aligns such lengths
			return buffer.Sub(offset, offset+bytes), err
		})
		if err != nil {
			return contest.Outcome{}, err
		}
		trials[i] = bench.Trial{Workload: w, Rank: rank, Device: bench.Host{}, Group: []bench.Buffers{w.Place(rank, memory, inPlace)}}
	}
	r.slots[request.Slot] = trials
	var choice shoal.Choice
	err := r.library.Explained(&choice).Bind(ctx, w, trials[0].Group)()
	return contest.Chose(choice), err
}

func (r *shoalRank) check(ctx context.Context, trials []bench.Trial, salt uint64) (outcome contest.Outcome, err error) {
	defer runtime.GC() // now, so that no collection runs beside another contender's batch
	for _, trial := range trials {
		wrong, err := trial.Check(salt, r.library.Bind(ctx, trial.Workload, trial.Group))
		if outcome.Wrong += int64(wrong); err != nil {
			return outcome, err
		}
	}
	return outcome, nil
}

func nothing() error { return nil }

// step returns a function that makes one call, on each set of buffers in turn.
func (r *shoalRank) step(ctx context.Context, trials []bench.Trial, request request) (_ func() error, err error) {
	steps := make([]func() error, len(trials))
	for i, trial := range trials {
		if steps[i] = nothing; request.Communicate != 0 {
			steps[i] = r.library.Bind(ctx, trial.Workload, trial.Group)
		}
		if request.Touch != 0 {
			if steps[i], err = bench.Touched(steps[i], trial.Group); err != nil {
				return nil, err
			}
		}
	}
	if len(steps) == 1 {
		return steps[0], nil
	}
	return func() error {
		if r.turn++; r.turn >= len(steps) {
			r.turn = 0
		}
		return steps[r.turn]()
	}, nil
}

func (r *shoalRank) time(ctx context.Context, trials []bench.Trial, request request) (outcome contest.Outcome, err error) {
	step, err := r.step(ctx, trials, request)
	if err != nil {
		return outcome, err
	}
	warmUp := bench.Sequence(bench.Repeat(int(request.Warmups), step), func() error { return r.library.Comm.Barrier(ctx) })
	batch := bench.Repeat(int(request.Calls), step)

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	if err := warmUp(); err != nil {
		return outcome, err
	}
	elapsed, err := bench.Host{}.Time(batch, nothing)
	runtime.ReadMemStats(&after)
	return contest.Outcome{Microseconds: elapsed / float64(request.Calls), Allocations: int64(after.Mallocs - before.Mallocs)}, err
}
