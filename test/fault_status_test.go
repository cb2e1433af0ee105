package test

import (
	"bytes"
	"encoding/json"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/status"
)

func (c *cast) summary() status.Summary {
	c.t.Helper()
	found, err := status.Find(background, c.pids()...)
	must(c.t, err)
	return found.Summarize()
}

// awaitStatus returns the one communicator, once a condition holds for it.
func (c *cast) awaitStatus(holds func([]status.Rank) bool) status.Communicator {
	c.t.Helper()
	for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		summary := c.summary()
		if len(summary.Communicators) == 1 && holds(summary.Communicators[0].Ranks) {
			c.t.Log(summary)
			return summary.Communicators[0]
		}
		if time.Since(start) > processPatience/4 {
			c.t.Fatal(summary)
		}
	}
}

func TestStatusShowsWhoWaitsAndWhoIsLate(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		c := v.open(t, 3)
		for range 5 {
			wait := c.start(cue{Act: sumOnce, Count: 5}, 0, 2)
			c.succeed(cue{Act: sumOnce, Count: 5, Delay: underWay}, 1)
			c.wantSuccess(wait())
		}
		wait := c.start(cue{Act: sumOnce, Count: 7}, 0, 2)
		got := c.awaitStatus(func(ranks []status.Rank) bool {
			return slices.Equal(ranks[0].WaitingFor, []int{1}) && slices.Equal(ranks[2].WaitingFor, []int{1})
		})
		for rank, r := range got.Ranks {
			state, call := "waiting", "collective 6, allreduce(7 x int32"
			if rank == 1 {
				state, call = "between calls", "collective 5, allreduce(5 x int32"
			}
			if r.State != state || !strings.Contains(r.Call, call) || r.PID != c.pid(rank) || r.Habitual != (rank == 1) {
				t.Errorf("got %+v", r)
			}
		}
		c.succeed(cue{Act: sumOnce, Count: 7}, 1)
		c.wantSuccess(wait())
	}, overSharedMemory, overTCP, inOneGPUContext)
}

func TestStatusShowsAFrozenRankAndAFailure(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 2)
	c.processes[0].signal(syscall.SIGSTOP)
	c.succeed(cue{Act: abort}, 1)
	got := c.awaitStatus(func(ranks []status.Rank) bool { return ranks[1].State == "failed" })
	if got.Ranks[0].State != "silent" || !strings.Contains(got.Error, "called Abort") {
		t.Errorf("got %+v", got)
	}
}

var statusRole = defineRole("status", func() error {
	if user, _ := listen[int](); user != os.Geteuid() {
		if err := syscall.Setuid(user); err != nil {
			return err
		}
	}
	found, err := status.Find(background)
	say(found.Summarize())
	return err
})

func TestStatusFindsTheJobsOfItsOwnUser(t *testing.T) {
	t.Parallel()
	const nobody = 65534
	m := newMachine(t)
	openOn([]machine{m, m})
	openOn([]machine{m})
	for user, want := range map[int]int{os.Geteuid(): 2, nobody: 0} {
		p := statusRole.start(t, m.enter())
		p.tell(user)
		if got := hear[status.Summary](p); len(got.Communicators) != want || len(got.Silent) > 0 {
			t.Errorf("user %d sees %v", user, got)
		}
	}
}

func TestTraceAndCounters(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		const calls, late = 70, 3 * underWay
		c := v.open(t, 2)
		for range calls - 1 {
			c.succeed(cue{Act: sumOnce, Count: 5})
		}
		wait := c.start(cue{Act: sumOnce, Count: 5}, 0)
		c.awaitStatus(func(ranks []status.Rank) bool { return ranks[0].State == "waiting" })
		c.succeed(cue{Act: sumOnce, Count: 5, Delay: late}, 1)
		c.wantSuccess(wait())
		c.succeed(cue{Act: send, Rank: 1}, 0)

		comm := c.actors[0].Comm
		if stats := comm.Stats(); stats.Collectives != calls || stats.Transfers != 1 || stats.Waited == 0 {
			t.Errorf("got %+v", stats)
		}
		comm.Abort()
		spans := traceSpans(t, comm)
		if len(spans["allreduce"]) != 64 || len(spans["send"]) != 1 || spans["allreduce"][63] < late || spans["allreduce"][63] > processPatience {
			t.Errorf("got %v", spans)
		}
	}, inOneProcess, inOneGPUContext)
}

// traceSpans returns the lengths of a trace's finished calls, by name.
func traceSpans(t *testing.T, comm *shoal.Comm) map[string][]time.Duration {
	var written bytes.Buffer
	must(t, comm.WriteTrace(&written))
	var trace struct {
		TraceEvents []struct {
			Name, Ph string
			Dur      float64
		}
		OtherData struct{ Version int }
	}
	must(t, json.Unmarshal(written.Bytes(), &trace))
	if trace.OtherData.Version != status.TraceVersion {
		t.Errorf("got version %d", trace.OtherData.Version)
	}
	spans := map[string][]time.Duration{}
	for _, event := range trace.TraceEvents {
		if event.Ph == "X" {
			spans[event.Name] = append(spans[event.Name], time.Duration(event.Dur*1e3))
		}
	}
	return spans
}
