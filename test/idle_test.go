package test

import (
	"fmt"
	"math"
	"os"
	"runtime/metrics"
	"syscall"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// openIdle takes many cues, each of which has the patience of one call.
func (c *cast) openIdle(v venue, count int) {
	name := "used"
	if v.hosts > 0 { // a call would leave its connections open
		name = ""
	}
	for range count / 10 {
		c.succeed(cue{Act: openMany, Count: 10, Name: name})
	}
}

var (
	// openMany makes Count communicators, and with a Name, one call in each.
	openMany = defineAct("open many", func(a *actor, c cue) error {
		for range c.Count {
			comm, err := a.Split(a.ctx, 0, 0)
			if err == nil && c.Name != "" {
				err = comm.Barrier(a.ctx)
			}
			if a.mesh = append(a.mesh, comm); err != nil {
				return err
			}
		}
		return nil
	})

	countDescriptors = defineAct("count descriptors", func(a *actor, _ cue) error {
		open, err := os.ReadDir("/proc/self/fd")
		a.figure = float64(len(open))
		return err
	})

	// rest gives the wake-ups in a second, or with a Name the share of a core.
	rest = defineAct("rest", func(a *actor, c cue) error {
		read := wakeUps
		if c.Name != "" {
			read = func() float64 { return processorTime().Seconds() }
		}
		start, before := time.Now(), read()
		time.Sleep(c.Delay)
		a.figure = (read() - before) / time.Since(start).Seconds()
		return nil
	})

	awaitAllErrors = defineAct("await all errors", func(a *actor, _ cue) (err error) {
		for _, a.Comm = range a.mesh {
			if err = a.orLaterError(nil); err == nil {
				return fmt.Errorf("one of %d communicators has not failed", len(a.mesh))
			}
		}
		return err
	})
)

// wakeUps counts those of goroutines. The kernel's count has the runtime's own naps too, which grow with the load.
func wakeUps() (count float64) {
	const samplingPeriod = 8
	sample := []metrics.Sample{{Name: "/sched/latencies:seconds"}}
	metrics.Read(sample)
	for _, sampled := range sample[0].Value.Float64Histogram().Counts {
		count += samplingPeriod * float64(sampled)
	}
	return count
}

func (c *cast) highest(q cue) (figure float64) {
	for _, e := range c.succeed(q) {
		figure = max(figure, e.Figure)
	}
	return figure
}

// awaitRest returns the wake-ups in a second, once they are few. To look at each communicator takes thousands.
func (c *cast) awaitRest() float64 {
	for start := time.Now(); ; {
		wakeUps := c.highest(cue{Act: rest, Delay: time.Second})
		if wakeUps < 100 {
			return wakeUps
		}
		if time.Since(start) > processPatience/2 {
			c.t.Fatalf("an idle rank wakes %.0f times a second", wakeUps)
		}
	}
}

func TestIdleCommunicatorsAreNearlyFree(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		t.Parallel()
		const communicators = 100
		c := v.open(t, 4)
		before := c.highest(cue{Act: countDescriptors})
		c.openIdle(v, communicators)
		wakeUps, descriptors := c.awaitRest(), c.highest(cue{Act: countDescriptors})
		if t.Logf("%.0f descriptors, %.0f wake-ups a second", descriptors, wakeUps); descriptors > before+communicators/10 {
			t.Error("communicators hold descriptors of their own")
		}
		c.processes[2].signal(syscall.SIGKILL)
		c.wantBlame(c.within(2*time.Second, c.start(cue{Act: awaitAllErrors}, 0, 1, 3)), shoal.ErrRankLost, 2)
	}, overSharedMemory, overBoth)
}

func init() {
	// A proxy that looks every 2 ms wakes itself and its timer, a thousand times a second.
	exercises["rest"] = func(m *member) error {
		for range 2 {
			if err := m.play(trial{Collective: plan.AllReduce, Type: shoal.Int32, Count: 99}); err != nil {
				return err
			}
			for start, woken := time.Now(), math.Inf(1); woken > 100; {
				if time.Since(start) > processPatience/2 {
					return fmt.Errorf("an idle rank wakes %.0f times a second", woken)
				}
				before := wakeUps()
				time.Sleep(time.Second)
				woken = wakeUps() - before
			}
		}
		return nil
	}
}

func TestTheProxyOfAnIdleCommunicatorRests(t *testing.T) {
	runOnHosts(t, []map[int]engine{{0: onGPU}, {1: onGPU}}, "SHOAL_TEST_EXERCISE=rest")
}

// TestCostOfIdleCommunicators only measures.
func TestCostOfIdleCommunicators(t *testing.T) {
	if !*measureCost {
		t.Skip("needs -cost")
	}
	inVenues(t, func(t *testing.T, v venue) {
		c := v.open(t, 8)
		c.openIdle(v, 300)
		time.Sleep(3 * time.Second)
		t.Logf("%.2f%% of a core, %.0f wake-ups a second, %.0f descriptors", 100*c.highest(cue{Act: rest, Name: "time", Delay: 15 * time.Second}),
			c.highest(cue{Act: rest, Delay: 2 * time.Second}), c.highest(cue{Act: countDescriptors}))
	}, overSharedMemory, overBoth)
}
