package bench

import (
	"context"
	"errors"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// The emulator's memory is private to a process, so these ranks are goroutines.
func TestSweepOnTheEmulatedGPU(t *testing.T) {
	machine, err := emulator.New(emulator.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer machine.Close()
	defer devicetest.UseDriver(machine)()

	for name, change := range map[string]func(*Options){
		"eager":      func(o *Options) { o.Misalignment = 1 },
		"graph":      func(o *Options) { o.GraphLaunches = 2 },
		"registered": func(o *Options) { o.Registration, o.Collective = Registered, plan.ReduceScatter },
		"allocated":  func(o *Options) { o.Registration, o.Collective, o.GraphLaunches = Allocated, plan.AllGather, 1 },
		"grouped":    func(o *Options) { o.Collective, o.GroupSize = SendRecv, 2 },
	} {
		options := Options{
			Types: []reduce.Type{reduce.Float32}, Ops: []reduce.Op{reduce.Sum}, OnGPU: true,
			MinBytes: 24, MaxBytes: 100_000, StepFactor: 4000, Iterations: 2, Checks: 1, GroupSize: 1,
		}
		change(&options)
		t.Run(name, func(t *testing.T) { sweepLocally(t, options) })
	}
}

func sweepLocally(t *testing.T, options Options) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	comms, err := shoal.Local(ctx, 2, shoal.OnGPU(0))
	if err != nil {
		t.Fatal(err)
	}
	ranks, ctx := errgroup.WithContext(ctx)
	for _, comm := range comms {
		ranks.Go(func() (err error) {
			s := &Sweep{Options: options, comm: comm}
			if s.gpu, err = OpenGPU(comm.Rank()); err != nil {
				return err
			}
			defer func() { err = errors.Join(err, s.Close()) }()
			if err := s.prepare(ctx); err != nil {
				return err
			}
			return s.Run(ctx, func(row Row) {
				if row.OutOfPlace.Wrong != 0 || row.OutOfPlace.Microseconds <= 0 || row.InPlace != nil && row.InPlace.Wrong != 0 {
					t.Errorf("got %+v and %+v", row, row.InPlace)
				}
			})
		})
	}
	if err := ranks.Wait(); err != nil {
		t.Error(err)
	}
}
