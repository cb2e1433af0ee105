package test

import (
	"context"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

const deadline = 700 * time.Millisecond

// checkMissing leaves rank 2 out of a call that the cue, or SHOAL_TIMEOUT, limits.
func (c *cast) checkMissing(q cue, limit time.Duration) {
	c.t.Helper()
	c.succeed(cue{Act: sumOnce, Count: 5})
	start := time.Now()
	endings := c.within(limit+time.Second, c.start(q, c.except(2)...))
	if took := time.Since(start); took < limit {
		c.t.Errorf("gave up after %v", took)
	}
	c.wantBlame(endings, shoal.ErrTimeout, 2)
	c.wantBlame(endings, context.DeadlineExceeded, 2)
	c.wantWords(endings, "its last was", "collective 1, allreduce(5 x int32")
	c.wantBlame(c.start(cue{Act: awaitError}, 2)(), shoal.ErrTimeout, 2)
}

var (
	// allocate takes the count in KiB.
	allocate = defineAct("allocate", func(a *actor, c cue) error {
		_, err := a.Alloc(a.ctx, shoal.Uint8, c.Count<<10)
		return err
	})

	// pairUp makes a second communicator of ranks 0 and 1, of ranks 2 and 3, and so on.
	pairUp = defineAct("pair up", func(a *actor, _ cue) (err error) {
		a.other, err = a.Split(a.ctx, a.Rank()/2, 0)
		return err
	})

	meetPartner = defineAct("meet partner", func(a *actor, _ cue) error { return a.other.Barrier(a.ctx) })
)

func TestMissingRank(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		for _, q := range []cue{{Act: sumOnce, Count: 4096}, {Act: receive, Rank: 2}, {Act: allocate}, {Act: pairUp}} {
			if v.name == overTCP.name && q.Act != sumOnce || v.engine == onGPU && q.Act == pairUp {
				continue
			}
			t.Run(string(q.Act), func(t *testing.T) {
				if v.processes {
					t.Parallel()
				}
				q.Deadline = deadline
				v.open(t, 4).checkMissing(q, deadline)
			})
		}
	}, overSharedMemory, overTCP, inOneGPUContext)
}

// shortTimeout also limits joining, which processes that start slowly would miss.
const (
	shortTimeout        = time.Second
	shortTimeoutSetting = "SHOAL_TIMEOUT=1s"
)

func TestMissingRankWithoutADeadline(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		v.open(t, 3, shortTimeoutSetting).checkMissing(cue{Act: sumOnce, Count: 8}, shortTimeout)
	}, inOneProcess, inOneGPUContext)
}

func TestADeadlineOutranksTheTimeout(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		c := v.open(t, 2, shortTimeoutSetting)
		wait := c.start(cue{Act: sumOnce, Count: 8, Deadline: time.Minute}, 0)
		c.succeed(cue{Act: sumOnce, Count: 8, Deadline: time.Minute, Delay: shortTimeout + 400*time.Millisecond}, 1)
		c.wantSuccess(wait())
	}, inOneProcess, inOneGPUContext)
}

func TestMissingRankBehindAChainOfWaits(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 4)
	c.start(cue{Act: receive, Rank: 3}, 2)
	c.start(cue{Act: receive, Rank: 2}, 1)
	c.wantBlame(c.start(cue{Act: sumOnce, Count: 8, Deadline: deadline}, 0)(), shoal.ErrTimeout, 3)
}

func TestMissingRankBehindAnotherCommunicator(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 4)
	c.succeed(cue{Act: pairUp})
	c.start(cue{Act: meetPartner}, 2)
	endings := c.start(cue{Act: sumOnce, Count: 8, Deadline: deadline}, 0, 1)()
	c.wantBlame(endings, shoal.ErrTimeout, 3)
	c.wantWords(endings, "is waiting in collective 1, barrier of another communicator")
}

func TestMissingRankThatIsFrozen(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 4)
	c.processes[1].signal(syscall.SIGSTOP)
	endings := c.within(deadline+time.Second, c.start(cue{Act: sumOnce, Count: 8, Deadline: deadline}, 0, 2, 3))
	c.wantBlame(endings, shoal.ErrTimeout, 1)
	c.wantWords(endings, "does not answer")
}

func TestDeadlock(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 3)
	c.start(cue{Act: receive, Rank: 2}, 1)
	endings := c.start(cue{Act: receive, Rank: 1, Deadline: deadline}, 2)()
	c.wantBlame(endings, shoal.ErrTimeout, 1, 2)
	c.wantWords(endings, "waiting for each other")
}

func TestMissingRankThatNeverJoins(t *testing.T) {
	t.Parallel()
	for _, absent := range []int{0, 2} {
		c := &cast{t: t, processes: actorRole.startJob(t, 4)}
		c.succeed(cue{Act: nothing})
		for rank, e := range c.start(cue{Act: join, Name: string(onHost), Deadline: deadline}, c.except(absent)...)() {
			if !e.is(shoal.ErrTimeout) || !slices.Equal(e.ranks(), []int{absent}) {
				t.Errorf("rank %d blames %v, want %d: %q", rank, e.ranks(), absent, e.Message)
			}
		}
	}
}

func TestKillDuringSetUp(t *testing.T) {
	t.Parallel()
	for _, q := range []cue{{Act: allocate}, {Act: pairUp}} {
		for victim := range 2 {
			c := overSharedMemory.open(t, 3)
			wait := c.start(q, c.except(victim)...)
			c.processes[victim].signal(syscall.SIGKILL)
			c.wantBlame(c.within(time.Second, wait), shoal.ErrRankLost, victim)
		}
	}
}

func TestAbortDuringSetUp(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 4)
	c.succeed(cue{Act: abort, Delay: underWay}, 1)
	c.wantBlame(c.within(underWay+time.Second, c.start(cue{Act: allocate}, 0, 1, 2)), shoal.ErrAborted, 1)
}
