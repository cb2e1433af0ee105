package test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// The long run: go test ./test -run Chaos -chaos 1000 -parallel 8. SHOAL_TEST_SEED repeats the choices of
// a run, though not its timing.
var chaosFaults = flag.Int("chaos", 16, "how many faults TestChaos injects")

// upset is one fault, in a job that makes random collectives and checks each result.
type upset struct {
	*cast
	rng       *rand.Rand
	trials    []trial
	victim    int
	survivors []int
}

type fault struct {
	name   string
	weight int
	// signals says that the victim must be a process.
	signals bool
	inject  func(upset)
}

var faults = []fault{
	{"kill", 6, true, upset.kill}, {"freeze", 1, true, upset.freeze}, {"stop", 1, true, upset.stop},
	{"pause", 2, true, upset.pause}, {"abort", 4, false, upset.abort},
	{"mismatch", 5, false, upset.mismatch}, {"missing", 2, false, upset.missing}, {"close", 2, false, upset.close},
}

func drawFault(rng *rand.Rand, v venue) fault {
	var urn []fault
	for _, f := range faults {
		if v.processes || !f.signals {
			urn = append(urn, slices.Repeat([]fault{f}, f.weight)...)
		}
	}
	return urn[rng.IntN(len(urn))]
}

func drawTrials(rng *rand.Rand, size, count int) (trials []trial) {
	for range count {
		tr := complete(rng, trial{
			Collective: collectives[rng.IntN(len(collectives))*min(1, rng.IntN(4))], // many are all-reduces
			Algorithm:  shoal.Algorithm(rng.IntN(1 + int(shoal.Tree))),
			Protocol:   shoal.Protocol(rng.IntN(1 + int(shoal.Simple))),
			Type:       shoal.Type(rng.IntN(int(reduce.NumTypes))),
		}, size, 512<<10)
		if tr.Algorithm == 0 && tr.Collective.Reduces() { // selection may add in any order
			tr.Type, tr.Count = shoal.Int32, tr.Count*tr.Type.Size()/4
		}
		tr.InPlace &= rng.Uint64()
		trials = append(trials, tr)
	}
	return trials
}

func TestChaos(t *testing.T) {
	t.Logf("SHOAL_TEST_SEED=%d", scheduleSeed)
	venues := []venue{overSharedMemory, overSharedMemory, overSharedMemory, overTCP, overTCP, overBoth, inOneProcess, inOneGPUContext}
	for i := range *chaosFaults {
		rng := rand.New(rand.NewPCG(scheduleSeed, uint64(i)))
		v := venues[i%len(venues)]
		f := drawFault(rng, v)
		t.Run(fmt.Sprint(i, "-", v.name, "-", f.name), func(t *testing.T) {
			var env []string
			if v.engine == onHost { // a GPU has room for one job at a time
				t.Parallel()
			}
			switch f.name {
			case "freeze":
				env = append(env, peerTimeoutSetting)
			case "pause":
				env = append(env, "SHOAL_WARN_AFTER=100ms")
			}
			u := upset{cast: v.open(t, 2+rng.IntN(4), env...), rng: rng}
			u.trials, u.victim = drawTrials(rng, u.size(), 1+rng.IntN(4)), rng.IntN(u.size())
			u.survivors = u.except(u.victim)
			if rng.IntN(3) == 0 {
				u.succeed(cue{Act: share})
			}
			u.succeed(cue{Act: rehearse, Trials: u.trials})
			f.inject(u)
		})
	}
}

var forever = cue{Act: runScripts, Count: -1}

func (u upset) moment() time.Duration { return time.Duration(u.rng.IntN(30_000)) * time.Microsecond }

// warmUp has all ranks complete some calls.
func (u upset) warmUp() { u.succeed(cue{Act: runScripts, Count: u.rng.IntN(12)}) }

func (u upset) kill() {
	u.start(forever, u.victim)
	wait := u.start(forever, u.survivors...)
	time.Sleep(u.moment())
	u.processes[u.victim].signal(syscall.SIGKILL)
	u.wantBlame(u.within(time.Second, wait), shoal.ErrRankLost, u.victim)
	u.checkShrink(u.survivors)
}

// stop fails the job at the program's own deadline.
func (u upset) stop() {
	u.warmUp()
	limited := forever
	limited.Delay = deadline
	u.start(forever, u.victim)
	wait := u.start(limited, u.survivors...)
	time.Sleep(u.moment())
	u.processes[u.victim].signal(syscall.SIGSTOP)
	u.wantBlame(wait(), shoal.ErrTimeout, u.victim)
	u.checkShrink(u.survivors)
}

// pause outlasts several warnings, and fails nothing.
func (u upset) pause() {
	wait := u.start(cue{Act: runScripts, Count: 40})
	time.Sleep(u.moment() / 8)
	u.processes[u.victim].signal(syscall.SIGSTOP)
	time.Sleep(time.Second)
	u.processes[u.victim].signal(syscall.SIGCONT)
	u.wantSuccess(wait())
	u.succeed(cue{Act: sumOnce, Count: 8})
}

// freeze meets a limit that the user has set.
func (u upset) freeze() { u.checkFreezeDuring(forever, u.moment(), u.victim) }

func (u upset) abort() {
	delay := u.moment()
	u.succeed(cue{Act: abort, Delay: delay}, u.victim)
	u.wantBlame(u.within(delay+time.Second, u.start(forever)), shoal.ErrAborted, u.victim)
	u.checkShrink(u.survivors)
}

func (u upset) missing() {
	u.warmUp()
	limited := forever
	limited.Delay = deadline
	// This is not timed: senders may run far ahead before the call whose deadline passes.
	u.wantBlame(u.start(limited, u.survivors...)(), shoal.ErrTimeout, u.victim)
	u.checkShrink(u.survivors)
}

func (u upset) close() {
	wait := u.start(forever, u.survivors...)
	u.succeed(cue{Act: runScripts, Count: u.rng.IntN(12)}, u.victim)
	u.succeed(cue{Act: closeComm}, u.victim)
	u.wantBlame(u.within(time.Second, wait), shoal.ErrRankLost, u.victim)
	u.checkShrink(u.survivors)
}

func (u upset) mismatch() {
	u.warmUp()
	own := slices.Clone(u.trials)
	odd := &own[u.rng.IntN(len(own))]
	switch choice := u.rng.IntN(3); {
	case choice == 0 && odd.Collective.Rooted():
		odd.Root = (odd.Root + 1) % u.size()
	case choice == 1 && !odd.Varying:
		odd.Count = 2*odd.Count + 1
	default:
		*odd = trial{Collective: plan.AllReduce, Type: (odd.Type + 1) % shoal.Type(reduce.NumTypes), Op: shoal.Max, Count: odd.Count}
	}
	u.succeed(cue{Act: rehearse, Trials: own}, u.victim)
	endings := u.within(time.Second, u.start(forever))
	if u.size() == 2 {
		u.wantBlame(endings, shoal.ErrMismatch, 0, 1)
	} else {
		u.wantMismatch(endings, u.victim)
	}
}
