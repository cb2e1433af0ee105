package test

import (
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/status"
)

var (
	// leaveFirstOut closes the world, and goes on with all ranks but the first.
	leaveFirstOut = defineAct("leave first out", func(a *actor, _ cue) (err error) {
		world := a.Comm
		if a.Comm, err = world.Split(a.ctx, min(a.Rank(), 1), 0); err != nil {
			return err
		}
		return world.Close()
	})

	useSecret = defineAct("use secret", func(_ *actor, c cue) error { return os.Setenv("SHOAL_SECRET", c.Name) })
)

// wantOwnCause wants errors that start with the rank, and tell of no earlier trouble.
func (c *cast) wantOwnCause(endings map[int]ending, rank int) {
	c.t.Helper()
	for _, e := range endings {
		if len(e.Origins) != 1 || e.Origins[0].PID != c.pid(rank) || strings.Contains(strings.ToLower(e.Message), "after ") {
			c.t.Errorf("the error starts with %+v: %s", e.Origins, e.Message)
		}
	}
}

func (c *cast) awaitState(rank int, state string) {
	c.t.Helper()
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		found, err := status.Find(background, c.pid(rank))
		must(c.t, err)
		if jobs := found.Jobs(); len(jobs) > 0 && jobs[0].State == state {
			return
		}
		if time.Since(start) > processPatience/4 {
			c.t.Fatalf("the job is not %s: %v", state, found.Summarize())
		}
	}
}

func TestABystanderHearsOfARecovery(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 4)
	c.succeed(cue{Act: pairUp})
	c.succeed(cue{Act: leaveFirstOut})
	c.processes[3].signal(syscall.SIGKILL)
	c.start(cue{Act: sumOnce, Count: 4}, 1, 2)()
	c.awaitState(0, "failed")
	c.succeed(cue{Act: shrink}, 1, 2)
	c.awaitState(0, "healthy")
	c.processes[1].signal(syscall.SIGKILL)
	c.wantOwnCause(c.start(cue{Act: meetPartner}, 0)(), 1)
}

func TestAWarningEndsWithItsCommunicator(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 3, "SHOAL_WARN_AFTER=100ms")
	c.succeed(cue{Act: pairUp})
	c.start(cue{Act: meetPartner, Deadline: 2 * deadline}, 0)()
	c.succeed(cue{Act: shrinkUntilItWorks, Rank: 1}, 0, 2)
	c.succeed(cue{Act: abort}, 0)
	c.wantOwnCause(c.start(cue{Act: sumOnce, Count: 4}, 2)(), 0)
}

func TestAJobWithAnotherSecretHearsOfNoFailure(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 3)
	c.succeed(cue{Act: leaveFirstOut})
	c.succeed(cue{Act: useSecret, Name: "another"}, 0, 1)
	id := c.start(cue{Act: makeID}, 0)()[0].Message
	first := c.start(cue{Act: joinAside, Name: id}, 0)
	c.succeed(cue{Act: joinAside, Name: id, Rank: 1}, 1)
	c.wantSuccess(first())
	c.processes[2].signal(syscall.SIGKILL)
	c.start(cue{Act: sumOnce, Count: 4}, 1)()
	c.processes[1].signal(syscall.SIGKILL)
	c.wantOwnCause(c.start(cue{Act: meetPartner}, 0)(), 1)
}
