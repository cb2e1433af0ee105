package test

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/status"
)

// A mesh of 2 x 2 x 2 ranks has a pair of ranks along each axis. Trouble with one rank reaches the opposite corner
// through three communicators.

var meshAxes = []string{"tp", "dp", "pp"}

// meshCulprit is member 1 of one pair and member 0 of another, so no local number is its own.
const meshCulprit = 5

var (
	// formMesh closes the world unless it is given a Name, so that no communicator has all ranks.
	formMesh = defineAct("form mesh", func(a *actor, c cue) error {
		for axis, name := range meshAxes {
			pair, err := a.Split(a.ctx, a.Rank()&^(1<<axis), 0)
			if err != nil {
				return err
			}
			pair.SetName(name)
			a.mesh = append(a.mesh, pair)
		}
		if c.Name != "" {
			return nil
		}
		return a.Close()
	})

	// stepAndMeet leaves out the first Rank axes, and ends with a barrier of the world.
	stepAndMeet = defineAct("step and meet", func(a *actor, c cue) error {
		for _, comm := range append(a.mesh[c.Rank:], a.Comm) {
			if err := comm.Barrier(a.ctx); err != nil {
				return err
			}
		}
		return nil
	})

	// stepMesh sums Count elements along each axis. After an error it does what Name says, as programs do.
	stepMesh = defineAct("step mesh", func(a *actor, c cue) (err error) {
		time.Sleep(c.Delay)
		for _, pair := range a.mesh {
			a.used = 0
			if err = pair.AllReduce(a.ctx, a.fill(c.Count, 0), a.fill(c.Count, 1), shoal.Sum); err != nil {
				break
			}
		}
		for i := 0; err != nil && i < len(a.mesh); i++ {
			switch c.Name {
			case "abort":
				a.mesh[i].Abort()
			case "close":
				_ = a.mesh[i].Close()
			}
		}
		return err
	})
)

// openMesh returns ranks that have made one step.
func openMesh(t *testing.T, v venue) *cast {
	c := v.open(t, 8)
	c.succeed(cue{Act: formMesh})
	c.succeed(cue{Act: stepMesh, Count: 4})
	return c
}

func (c *cast) wantOrigin(endings map[int]ending, words ...string) {
	c.t.Helper()
	for rank, e := range endings {
		_, detail, _ := strings.Cut(strings.TrimPrefix(e.Message, "shoal: "), ": ")
		if len(e.Origins) != 1 || e.Origins[0].JobRank != meshCulprit || e.Origins[0].PID != c.pid(meshCulprit) ||
			!strings.HasPrefix(detail, fmt.Sprintf("rank %d (group ", meshCulprit)) {
			c.t.Errorf("rank %d starts with %+v: %s", rank, e.Origins, e.Message)
		}
	}
	c.wantWords(endings, words...)
}

// wantVerdict asks all processes, and then only one that shares no communicator with the culprit, as on another host.
func (c *cast) wantVerdict(state string, words string) {
	c.t.Helper()
	for _, pids := range [][]int{c.pids(), {c.pid(2)}} {
		for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
			found, err := status.Find(background, pids...)
			must(c.t, err)
			jobs := found.Jobs()
			if len(jobs) == 1 && jobs[0].State == state && len(jobs[0].Culprits) == 1 && jobs[0].Culprits[0].JobRank == meshCulprit &&
				strings.Contains(jobs[0].Detail, words) {
				c.t.Log(found.Summarize().Brief())
				break
			}
			if time.Since(start) > processPatience/4 {
				c.t.Fatal(found.Summarize())
			}
		}
	}
}

func (c *cast) pids() (pids []int) {
	for rank := range c.size() {
		pids = append(pids, c.pid(rank))
	}
	return slices.Compact(pids)
}

func TestMeshNamesAnAbsentRank(t *testing.T) {
	for _, reaction := range []string{"stay", "abort", "close"} {
		t.Run(reaction, func(t *testing.T) {
			t.Parallel()
			c := openMesh(t, overBoth)
			// Three ranks miss it themselves. Their deadlines pass, or those of all.
			limited, rest := cue{Act: stepMesh, Count: 4, Name: reaction, Deadline: 3 * deadline}, cue{Act: stepMesh, Count: 4, Name: reaction}
			if reaction == "stay" {
				rest = limited
			}
			partners, others := c.start(limited, 1, 4, 7), c.start(rest, 0, 2, 3, 6)
			c.wantOrigin(others(), "has not made the call")
			endings := partners()
			c.wantOrigin(endings, "has not made the call")
			c.wantWords(map[int]ending{4: endings[4]}, `rank 5 (group "tp", member 1, `, `Rank 4 (group "tp", member 0) gave up on collective 2`)
		})
	}
}

func TestMeshNamesARankThatLeavesOutACall(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 8)
	c.succeed(cue{Act: formMesh, Name: "with the world"})
	c.start(cue{Act: stepAndMeet, Rank: 1}, meshCulprit)
	c.start(cue{Act: stepAndMeet}, c.except(meshCulprit, 3)...)
	c.wantOrigin(c.start(cue{Act: stepAndMeet, Deadline: 4 * deadline}, 3)(), "has gone on to a call of a larger communicator")
	c.wantVerdict("failed", "has gone on")
}

func TestMeshStatusNamesASlowAndThenAnAbsentRank(t *testing.T) {
	t.Parallel()
	c := openMesh(t, overBoth)
	for range 5 {
		wait := c.start(cue{Act: stepMesh, Count: 4}, c.except(meshCulprit)...)
		c.succeed(cue{Act: stepMesh, Count: 4, Delay: 4 * underWay}, meshCulprit)
		c.wantSuccess(wait())
	}
	c.wantVerdict("slowed", "is habitually late")
	wait := c.start(cue{Act: stepMesh, Count: 4}, c.except(meshCulprit)...)
	c.wantVerdict("held_up", "has not made the call")
	c.succeed(cue{Act: stepMesh, Count: 4}, meshCulprit)
	c.wantSuccess(wait())
}

func TestMeshNamesAMismatchedRank(t *testing.T) {
	t.Parallel()
	c := openMesh(t, overBoth)
	odd := c.start(cue{Act: stepMesh, Count: 9, Name: "abort"}, meshCulprit)
	c.wantOrigin(c.start(cue{Act: stepMesh, Count: 4, Name: "abort"}, c.except(meshCulprit)...)(), "allreduce(9 x int32")
	c.wantOrigin(odd())
	c.wantVerdict("failed", "most likely the one that differs")
}

func TestMeshNamesARankWhoseFirstCallDiffers(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 8)
	c.succeed(cue{Act: formMesh})
	wait := c.start(cue{Act: stepMesh, Count: 4, Name: "abort"}, c.except(meshCulprit)...)
	c.wantVerdict("held_up", "it made no call before")
	c.start(cue{Act: stepMesh, Count: 9, Name: "abort"}, meshCulprit)
	c.wantOrigin(wait(), "other groups of that name made the other call")
}

func TestMeshNamesAKilledRank(t *testing.T) {
	t.Parallel()
	c := openMesh(t, overBoth)
	wait := c.start(cue{Act: stepMesh, Count: 4, Name: "abort"}, c.except(meshCulprit)...)
	c.processes[meshCulprit].signal(syscall.SIGKILL)
	c.wantOrigin(wait(), "exited or was killed")
	c.wantVerdict("failed", "exited or was killed")
}

func TestAnExitAfterAFailurePassesTheCauseOn(t *testing.T) {
	t.Parallel()
	c := openMesh(t, overSharedMemory)
	c.start(cue{Act: stepMesh, Count: 4}, 1, 3, 7)
	wait := c.start(cue{Act: stepMesh, Count: 4, Name: "abort"}, 0, 2, 6)
	c.start(cue{Act: stepMesh, Count: 4, Deadline: deadline}, 4)()
	c.processes[4].signal(syscall.SIGKILL)
	c.wantOrigin(wait(), "After that, ")
}

func TestRanksThatWaitForEachOtherInTwoCommunicators(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 2)
	c.succeed(cue{Act: pairUp})
	c.start(cue{Act: meetPartner}, 1)
	endings := c.start(cue{Act: sumOnce, Count: 8, Deadline: deadline}, 0)()
	c.wantBlame(endings, shoal.ErrTimeout, 1)
	c.wantWords(endings, "has not made the call", "waiting for each other in several communicators", "barrier of another communicator")
}
