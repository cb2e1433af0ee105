package test

import (
	"context"
	"errors"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

// underWay is long enough for ranks to be in the middle of their calls.
const underWay = 100 * time.Millisecond

// checkKill kills a rank in the middle of its calls, and has the others go on without it.
func (c *cast) checkKill(victim int) {
	c.t.Helper()
	survivors := c.except(victim)
	c.start(cue{Act: sumForever, Count: 64 << 10}, victim)
	wait := c.start(cue{Act: sumForever, Count: 64 << 10}, survivors...)
	time.Sleep(underWay)
	c.processes[victim].signal(syscall.SIGKILL)
	c.wantBlame(c.within(time.Second, wait), shoal.ErrRankLost, victim)
	c.checkShrink(survivors)
}

func (c *cast) checkShrink(survivors []int) {
	c.t.Helper()
	for rank, e := range c.succeed(cue{Act: shrink}, survivors...) {
		if int(e.Figure) != len(survivors) {
			c.t.Fatalf("rank %d is now one of %v", rank, e.Figure)
		}
	}
	c.succeed(cue{Act: sumOnce, Count: 64 << 10}, survivors...)
}

func TestKill(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		v.open(t, 4).checkKill(0)
		v.open(t, 3).checkKill(2)
	}, overSharedMemory, overTCP)
}

// shrinkUntilItWorks starts by excluding Rank alone.
var shrinkUntilItWorks = defineAct("shrink until it works", func(a *actor, c cue) error {
	for excluded := []int{c.Rank}; ; {
		smaller, err := a.Shrink(a.ctx, excluded)
		if fault, ok := errors.AsType[*shoal.Error](err); ok && errors.Is(err, shoal.ErrRankLost) {
			excluded = append(excluded, fault.Culprits[0].Rank)
			continue
		}
		if err == nil {
			a.Comm = smaller
		}
		return err
	}
})

func TestShrinkNamesASecondCasualty(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 5)
	c.processes[0].kill()
	c.processes[3].kill()
	wait := c.start(cue{Act: shrinkUntilItWorks, Rank: 0}, 1, 2)
	c.succeed(cue{Act: shrinkUntilItWorks, Rank: 3}, 4)
	c.wantSuccess(wait())
	c.succeed(cue{Act: sumOnce, Count: 8}, 1, 2, 4)
}

func TestKillReachesRanksThatAreInNoCall(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 12) // too many for all to be linked
	wait := c.start(cue{Act: awaitError}, c.except(5)...)
	c.processes[5].signal(syscall.SIGKILL)
	c.wantBlame(c.within(time.Second, wait), shoal.ErrRankLost, 5)
}

func TestExitWithoutClose(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 3)
	wait := c.start(cue{Act: sumOnce, Count: 8}, 0, 2)
	c.processes[1].finish()
	c.wantBlame(c.within(time.Second, wait), shoal.ErrRankLost, 1)
}

func TestCloseTooSoon(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		for _, q := range []cue{{Act: sumOnce, Count: 8}, {Act: receive, Rank: 1}} {
			t.Run(string(q.Act), func(t *testing.T) {
				c := v.open(t, 3)
				c.succeed(cue{Act: sumOnce, Count: 5})
				c.succeed(cue{Act: closeComm}, 1)
				endings := c.within(time.Second, c.start(q, 0, 2))
				c.wantBlame(endings, shoal.ErrRankLost, 1)
				c.wantWords(endings, "closed the communicator", "allreduce(5 x int32")
			})
		}
	}, overSharedMemory, overTCP, inOneGPUContext)
}

var send = defineAct("send", func(a *actor, c cue) error { return a.Send(a.ctx, a.fill(1, 0), c.Rank) })

func TestARankMayCloseWhenItIsNoLongerNeeded(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 3)
	c.succeed(cue{Act: sumOnce, Count: 8})
	c.succeed(cue{Act: closeComm}, 2)
	c.processes[2].finish()
	wait := c.start(cue{Act: receive, Rank: 1}, 0)
	time.Sleep(time.Second)
	c.succeed(cue{Act: send, Rank: 0}, 1)
	c.wantSuccess(wait())
}

const (
	peerTimeout        = 2 * time.Second
	peerTimeoutSetting = "SHOAL_PEER_TIMEOUT=2s"
	// silenceLimit is the bound that the manual states.
	silenceLimit = peerTimeout + peerTimeout/8 + time.Second
)

// checkFreeze needs peerTimeoutSetting.
func (c *cast) checkFreeze(victim int) {
	c.t.Helper()
	c.checkFreezeDuring(cue{Act: sumForever, Count: 64 << 10}, underWay, victim)
}

func (c *cast) checkFreezeDuring(q cue, moment time.Duration, victim int) {
	c.t.Helper()
	survivors := c.except(victim)
	waitForVictim, wait := c.start(q, victim), c.start(q, survivors...)
	time.Sleep(moment)
	c.processes[victim].signal(syscall.SIGSTOP)
	endings := c.within(silenceLimit, wait)
	c.wantBlame(endings, shoal.ErrRankLost, victim)
	c.wantWords(endings, "SHOAL_PEER_TIMEOUT")

	c.processes[victim].signal(syscall.SIGCONT)
	c.wantBlame(c.within(time.Second, waitForVictim), shoal.ErrRankLost, victim)
	c.checkShrink(survivors)
}

func TestFreeze(t *testing.T) {
	t.Parallel()
	inVenues(t, func(t *testing.T, v venue) {
		t.Parallel()
		v.open(t, 3, peerTimeoutSetting).checkFreeze(1)
	}, overSharedMemory, overTCP)
}

func TestSuspendingTheWholeJobIsNoFault(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 2, peerTimeoutSetting, "SHOAL_TIMEOUT=2500ms")
	wait := c.start(cue{Act: sumOnce, Count: 8}, 0)
	time.Sleep(underWay)
	for _, s := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGCONT} {
		for _, p := range c.processes {
			p.signal(s)
		}
		if s == syscall.SIGSTOP {
			time.Sleep(3 * time.Second)
		}
	}
	time.Sleep(underWay)
	c.succeed(cue{Act: sumOnce, Count: 8}, 1)
	c.wantSuccess(wait())
}

func (c *cast) checkAbort() {
	c.t.Helper()
	// Rank 2 never comes to the call.
	c.succeed(cue{Act: abort, Delay: underWay}, 1)
	c.wantBlame(c.within(underWay+time.Second, c.start(cue{Act: sumOnce, Count: 8}, 0, 1)), shoal.ErrAborted, 1)
	c.wantBlame(c.within(time.Second, c.start(cue{Act: awaitError}, 2)), shoal.ErrAborted, 1)
}

func TestAbort(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) { v.open(t, 3).checkAbort() }, overSharedMemory, overTCP, inOneProcess, inOneGPUContext)
}

func TestAbortNeedsNoPeer(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 2)
	c.processes[1].signal(syscall.SIGSTOP)
	c.succeed(cue{Act: abort, Delay: underWay}, 0)
	c.wantBlame(c.within(underWay+time.Second, c.start(cue{Act: sumOnce, Count: 8}, 0)), shoal.ErrAborted, 0)
	c.succeed(cue{Act: closeComm}, 0)
}

// queueAndAbort waits through the driver, which returns only once the kernels have really ended.
var queueAndAbort = defineAct("queue and abort", func(a *actor, _ cue) error {
	data := a.fill(64<<10, 1)
	for _, count := range []int{2, 4096, data.Len()} {
		if err := a.AllReduce(a.ctx, data.Sub(0, count), data.Sub(0, count), shoal.Sum, shoal.OnStream(a.stream)); err != nil {
			return err
		}
	}
	if err := a.Recv(a.ctx, data, 1, shoal.OnStream(a.stream)); err != nil {
		return err
	}
	time.AfterFunc(underWay, a.Abort)
	if err := a.device.Synchronize(a.stream); err != nil {
		return err
	}
	return a.Err()
})

func TestAbortEndsQueuedKernels(t *testing.T) {
	c := inOneGPUContext.open(t, 2)
	c.wantBlame(c.within(underWay+time.Second, c.start(cue{Act: queueAndAbort}, 0)), shoal.ErrAborted, 0)
}

var abortAndExit = defineAct("abort and exit", func(a *actor, _ cue) error {
	a.Abort()
	os.Exit(0)
	return nil
})

var sumAndExit = defineAct("sum and exit", func(a *actor, c cue) error {
	_ = a.sumOnes(c.Count, shoal.WithAlgorithm(shoal.Ring)) // it is meant to fail
	os.Exit(0)
	return nil
})

func TestARankThatExitsOnAnErrorIsNotBlamed(t *testing.T) {
	t.Parallel()
	for range 5 {
		c := overSharedMemory.open(t, 4)
		c.start(cue{Act: sumAndExit, Count: 8}, 0, 1)
		wait := c.start(cue{Act: sumOnce, Count: 8}, 3)
		c.start(cue{Act: abortAndExit}, 2)
		c.wantBlame(wait(), shoal.ErrAborted, 2)
	}
}

func TestCancellingMatchesTheContextOnEveryRankThatSharesIt(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		ctx, cancel := context.WithCancel(background)
		defer cancel()
		w := newWorld(t, e, 3)
		time.AfterFunc(underWay, cancel)
		for rank, err := range w.try(func(m *member) error { return m.Recv(ctx, m.take(8), (m.Rank()+1)%3) }) {
			if !errors.Is(err, context.Canceled) {
				t.Errorf("rank %d: %v", rank, err)
			}
		}
	})
}

func TestCloseEndsAWait(t *testing.T) {
	c := inOneProcess.open(t, 2)
	wait := c.start(cue{Act: receive, Rank: 1}, 0)
	time.Sleep(underWay)
	must(t, c.actors[0].Close())
	c.wantBlame(c.within(time.Second, wait), shoal.ErrClosed)
}
