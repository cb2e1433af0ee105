package main

import (
	"context"
	"errors"
	"runtime"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tools/bench"
)

// shoalRank is Shoal's twin of mpi/rank.c.
type shoalRank struct {
	library   bench.Shoal
	workloads []bench.Workload
	trials    []bench.Trial
}

func serveShoal(ctx context.Context) error {
	s, err := parseSettings()
	if err != nil {
		return err
	}
	comm, err := shoal.Init(ctx)
	if err != nil {
		return err
	}
	r := shoalRank{library: bench.Shoal{Comm: comm, Options: bench.Pin(s.Algorithm, s.Protocol)}, workloads: s.Workloads(comm.Size())}
	err = contest.Serve(comm.Rank(), func(request request) (contest.Outcome, error) {
		switch request.Verb {
		case verbPrepare:
			return r.prepare(ctx, r.workloads[request.Slot])
		case verbTime:
			return r.time(ctx, r.trials[request.Slot], request)
		default:
			trial := r.trials[request.Slot]
			wrong, err := trial.Check(uint64(request.Salt), r.library.Bind(ctx, trial.Workload, trial.Group))
			return contest.Outcome{Wrong: int64(wrong)}, err
		}
	})
	return errors.Join(err, comm.Close())
}

func (r *shoalRank) prepare(ctx context.Context, w bench.Workload) (contest.Outcome, error) {
	memory, err := bench.AllocBuffers(w.Bytes(), bench.Host{}.Alloc)
	if err != nil {
		return contest.Outcome{}, err
	}
	rank := r.library.Comm.Rank()
	// MPI's broadcast has one buffer on the root, so Shoal's gets the same work.
	group := []bench.Buffers{w.Place(rank, memory, w.Collective == plan.Broadcast && rank == w.Root)}
	r.trials = append(r.trials, bench.Trial{Workload: w, Rank: rank, Device: bench.Host{}, Group: group})
	var choice shoal.Choice
	err = r.library.Explained(&choice).Bind(ctx, w, group)()
	runtime.GC() // now, so that no collection runs beside another contender's batch
	return contest.Chose(choice), err
}

func (r *shoalRank) time(ctx context.Context, trial bench.Trial, request request) (outcome contest.Outcome, err error) {
	nothing := func() error { return nil }
	step := nothing
	if request.Communicate != 0 {
		step = r.library.Bind(ctx, trial.Workload, trial.Group)
	}
	if request.Touch != 0 {
		if step, err = bench.Touched(step, trial.Group); err != nil {
			return outcome, err
		}
	}
	warmUp := bench.Sequence(bench.Repeat(int(request.Warmups), step), func() error { return r.library.Comm.Barrier(ctx) })
	batch := bench.Repeat(int(request.Calls), step)

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	if err := warmUp(); err != nil {
		return outcome, err
	}
	elapsed, err := trial.Device.Time(batch, nothing)
	runtime.ReadMemStats(&after)
	return contest.Outcome{Microseconds: elapsed / float64(request.Calls), Allocations: int64(after.Mallocs - before.Mallocs)}, err
}
