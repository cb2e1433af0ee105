package test

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal"
)

func processorTime() time.Duration {
	var spent unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &spent)
	return time.Duration(spent.Nano())
}

const watchedWait = 1500 * time.Millisecond

// sumAndAccount gives the share of a core that its process used.
var sumAndAccount = defineAct("sum and account", func(a *actor, _ cue) error {
	start, before := time.Now(), processorTime()
	err := a.sumOnes(8)
	a.figure = float64(processorTime()-before) / float64(time.Since(start))
	return err
})

func (c *cast) checkWaitingIsCheap() {
	c.t.Helper()
	c.succeed(cue{Act: sumAndAccount})
	wait := c.start(cue{Act: sumAndAccount}, c.except(0)...)
	time.Sleep(watchedWait)
	c.succeed(cue{Act: sumAndAccount}, 0)
	endings := wait()
	c.wantSuccess(endings)
	for rank, e := range endings {
		if c.t.Logf("rank %d used %.1f%% of a core", rank, 100*e.Figure); e.Figure > 0.05 && !raceDetector {
			c.t.Error("that is more than 5%")
		}
	}
}

func TestWaitingIsCheap(t *testing.T) {
	t.Parallel()
	inVenues(t, func(t *testing.T, v venue) {
		t.Parallel()
		v.open(t, 2).checkWaitingIsCheap()
	}, overSharedMemory, overTCP)
}

// countAllocations makes bursts of calls with pauses between them, as a training loop does. It gives the
// fewest allocations of any round, since the runtime makes a few when it starts a thread, and buffers
// grow at their first use.
var countAllocations = defineAct("count allocations", func(a *actor, _ cue) error {
	data := a.fill(256, 0)
	var before, after runtime.MemStats
	for round := range 12 {
		runtime.ReadMemStats(&before)
		for range 3 {
			for range 20 {
				if err := a.AllReduce(a.ctx, data, data, shoal.Sum); err != nil {
					return err
				}
			}
			time.Sleep(150 * time.Millisecond)
		}
		runtime.ReadMemStats(&after)
		if count := float64(after.Mallocs - before.Mallocs); round == 0 || count < a.figure {
			a.figure = count
		}
	}
	return nil
})

func TestTheWholeProcessAllocatesNothing(t *testing.T) {
	if raceDetector {
		t.Skip("the race detector allocates")
	}
	t.Parallel()
	// The short timeout brings pings into every round.
	for rank, e := range overSharedMemory.open(t, 2, "SHOAL_PEER_TIMEOUT=3s").succeed(cue{Act: countAllocations}) {
		if e.Figure > 0 {
			t.Errorf("rank %d made %v allocations", rank, e.Figure)
		}
	}
}

// withLimit runs a function under a lower limit on a resource.
func withLimit(resource int, limit uint64, run func() error) error {
	var usual unix.Rlimit
	if err := unix.Getrlimit(resource, &usual); err != nil {
		return err
	}
	if err := unix.Setrlimit(resource, &unix.Rlimit{Cur: limit, Max: usual.Max}); err != nil {
		return err
	}
	return errors.Join(run(), unix.Setrlimit(resource, &usual))
}

func openDescriptors() int {
	entries, _ := os.ReadDir("/proc/self/fd")
	return len(entries) - 1
}

// localWithFewDescriptors has Count to spare.
var localWithFewDescriptors = defineAct("local with few descriptors", func(a *actor, c cue) error {
	return withLimit(unix.RLIMIT_NOFILE, uint64(openDescriptors()+c.Count), func() error {
		comms, err := shoal.Local(a.ctx, 2)
		for _, comm := range comms {
			err = errors.Join(err, comm.Close())
		}
		return err
	})
})

func TestRunningOutOfDescriptors(t *testing.T) {
	t.Parallel()
	c := &cast{t: t}
	const most = 20
	for range most {
		c.processes = append(c.processes, actorRole.start(t, nil))
	}
	c.succeed(cue{Act: localWithFewDescriptors, Count: 100}) // opens the runtime's own
	for spare := range most {
		c.start(cue{Act: localWithFewDescriptors, Count: spare}, spare)
	}
	for spare := range most {
		if e := c.ending(spare); (e.Message != "" || spare == 0) && !strings.Contains(e.Message, "ulimit -n") {
			t.Errorf("with %d to spare: %q", spare, e.Message)
		}
	}
	c.succeed(cue{Act: localWithFewDescriptors, Count: 100})
}

var allocateWithNoDescriptors = defineAct("allocate with no descriptors", func(a *actor, c cue) error {
	return withLimit(unix.RLIMIT_NOFILE, 0, func() error { return acts[allocate](a, c) })
})

func TestRunningOutOfDescriptorsLater(t *testing.T) {
	t.Parallel()
	for poor := range 2 {
		c := overSharedMemory.open(t, 2)
		wait := c.start(cue{Act: allocate}, 1-poor)
		c.wantWords(c.start(cue{Act: allocateWithNoDescriptors}, poor)(), "ulimit -n")
		c.wantBlame(wait(), shoal.ErrAborted, poor)
	}
}

var allocateInLittleRoom = defineAct("allocate in little room", func(a *actor, c cue) error {
	statm, err := os.ReadFile("/proc/self/statm")
	if err != nil {
		return err
	}
	pages, _ := strconv.Atoi(strings.Fields(string(statm))[0])
	return withLimit(unix.RLIMIT_AS, uint64(pages*os.Getpagesize()+c.Count<<10), func() error { return acts[allocate](a, c) })
})

func TestRunningOutOfMemory(t *testing.T) {
	t.Parallel()
	const gibibyte = 1 << 20
	c := overSharedMemory.open(t, 2)
	c.wantWords(c.start(cue{Act: allocate, Count: 32 << 10 * gibibyte})(), "cannot allocate", "free memory")

	wait := c.start(cue{Act: allocate, Count: gibibyte / 2}, 0)
	c.wantWords(c.start(cue{Act: allocateInLittleRoom, Count: gibibyte / 2}, 1)(), "ulimit -v")
	c.wantWords(wait(), fmt.Sprint("pid ", c.pid(1)), "ulimit -v")
	c.succeed(cue{Act: sumOnce, Count: 8})
}

func TestRunningOutOfGPUMemory(t *testing.T) {
	c := inOneGPUContext.open(t, 2)
	c.wantWords(c.start(cue{Act: allocate, Count: 1 << 37})(), "memory")
	c.succeed(cue{Act: sumOnce, Count: 8})
}
