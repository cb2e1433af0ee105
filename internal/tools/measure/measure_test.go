package measure

import (
	"context"
	"errors"
	"math"
	"reflect"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/curves"
	"github.com/shoal/shoal/internal/tune/rules"
)

func TestSlowSpellsCancel(t *testing.T) {
	fast := &entrant{times: []float64{10, 40, 10, 40, 40, 10, 40, 10, 99}}
	slow := &entrant{times: []float64{11, 44, 11, 44, 44, 11, 44, 11, 11}}
	r := race{entrants: []*entrant{fast, slow}}
	if times := r.estimates(); math.Abs(times[1]/times[0]-1.1) > 1e-9 || r.inDoubt() {
		t.Errorf("estimates %v, in doubt %v", times, r.inDoubt())
	}
	slow.times = []float64{9, 48, 12, 36, 48, 9, 36, 12, 99}
	if !r.inDoubt() {
		t.Error("times that scatter by 15% leave no doubt")
	}
}

// The emulator's memory is private to a process, so these ranks are goroutines.
func TestRanksGetTheSameTimesOnTheEmulatedGPU(t *testing.T) {
	if testing.Short() {
		t.Skip("builds the kernels")
	}
	machine, err := emulator.New(emulator.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer machine.Close()
	defer devicetest.UseDriver(machine)()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	comms, err := shoal.Local(ctx, 2, shoal.OnGPU(0))
	if err != nil {
		t.Fatal(err)
	}
	options := Options{Type: reduce.Float32, MinBytes: 1024, MaxBytes: 1024, StepFactor: 2, Rounds: 1, OnGPU: true, Automatic: true}
	var sets [2]curves.Set
	ranks, ctx := errgroup.WithContext(ctx)
	for rank, comm := range comms {
		ranks.Go(func() (err error) {
			s := &Session{Options: options, settings: config.Default(), comm: comm}
			if s.gpu, err = bench.OpenGPU(rank); err != nil {
				return err
			}
			defer func() { err = errors.Join(err, s.Close()) }()
			s.device = s.gpu
			s.memory, err = bench.AllocBuffers(s.MaxBytes, s.gpu.Alloc)
			steps := options.Steps(plan.AllReduce, 2)
			if err == nil {
				sets[rank], err = s.Run(ctx, plan.AllReduce, func() { steps-- })
			}
			if steps != 0 {
				t.Errorf("progress ends %d steps short", steps)
			}
			return err
		})
	}
	if err := ranks.Wait(); err != nil {
		t.Fatal(err)
	}
	if set := sets[0]; !reflect.DeepEqual(set, sets[1]) || len(set.Curves) < 9 || set.Device != rules.GPU || set.Time(set.Usual[0], 0) <= 0 {
		t.Errorf("%+v", sets)
	}
}
