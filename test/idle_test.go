package test

import (
	"fmt"
	"runtime/metrics"
	"syscall"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

// openIdle takes many cues, each of which has the patience of one call.
func (c *cast) openIdle(count int) {
	for range count / 10 {
		c.succeed(cue{Act: openMany, Count: 10})
	}
}

var (
	// openMany makes Count communicators, and one call in each.
	openMany = defineAct("open many", func(a *actor, c cue) error {
		for range c.Count {
			comm, err := a.Split(a.ctx, 0, 0)
			if err == nil {
				err = comm.Barrier(a.ctx)
			}
			if a.mesh = append(a.mesh, comm); err != nil {
				return err
			}
		}
		return nil
	})

	countDescriptors = defineAct("count descriptors", func(a *actor, _ cue) error {
		a.figure = float64(openDescriptors())
		return nil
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

// awaitRest returns once wake-ups and descriptors are few. To look at each communicator takes thousands of wake-ups.
func (c *cast) awaitRest(mostDescriptors float64) {
	for start := time.Now(); ; {
		wakeUps, descriptors := c.highest(cue{Act: rest, Delay: time.Second}), c.highest(cue{Act: countDescriptors})
		if wakeUps < 100 && descriptors <= mostDescriptors {
			return
		}
		if time.Since(start) > processPatience/2 {
			c.t.Fatalf("an idle rank wakes %.0f times a second, and holds %.0f descriptors", wakeUps, descriptors)
		}
	}
}

func TestIdleCommunicatorsAreNearlyFree(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		t.Parallel()
		const communicators = 100
		c := v.open(t, 4, "SHOAL_SOCKET_IDLE_TIME=1s")
		allowed := c.highest(cue{Act: countDescriptors}) + communicators/10
		if v.hosts > 0 {
			allowed += keptDescriptors
		}
		c.openIdle(communicators)
		c.awaitRest(allowed)
		c.processes[2].signal(syscall.SIGKILL)
		c.wantBlame(c.within(2*time.Second, c.start(cue{Act: awaitAllErrors}, 0, 1, 3)), shoal.ErrRankLost, 2)
	}, overSharedMemory, overBoth)
}

// TestCostOfIdleCommunicators only measures.
func TestCostOfIdleCommunicators(t *testing.T) {
	if !*measureCost {
		t.Skip("needs -cost")
	}
	inVenues(t, func(t *testing.T, v venue) {
		c := v.open(t, 8)
		c.openIdle(300)
		time.Sleep(20 * time.Second)
		t.Logf("%.2f%% of a core, %.0f wake-ups a second, %.0f descriptors", 100*c.highest(cue{Act: rest, Name: "time", Delay: 15 * time.Second}),
			c.highest(cue{Act: rest, Delay: 2 * time.Second}), c.highest(cue{Act: countDescriptors}))
	}, overSharedMemory, overBoth)
}
