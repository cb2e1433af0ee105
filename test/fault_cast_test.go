package test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/driver"
	blame "github.com/shoal/shoal/internal/fault"
)

// A fault test directs a cast of ranks, which are processes or goroutines. It cues each to perform an act,
// and judges the outcome that comes back.

// act has a name so that a process can be told to perform it.
type act string

var acts = map[act]func(*actor, cue) error{}

func defineAct(name act, perform func(*actor, cue) error) act {
	acts[name] = perform
	return name
}

type cue struct {
	Act act
	// Deadline, if set, limits the act's context.
	Deadline time.Duration
	// The rest is up to the act.
	Name   string
	Rank   int
	Count  int
	Delay  time.Duration
	Trials []trial
}

// actor is a rank, with what it keeps between acts.
type actor struct {
	*member
	ctx    context.Context
	engine engine
	// other is a second communicator.
	other    *shoal.Comm
	mesh     []*shoal.Comm
	unshared shoal.Buffer
	graphs   []driver.Graph
	scripts  []*script
	// figure goes back with the outcome.
	figure float64
}

// ending is the outcome of an act, as errors.Is and errors.As see it.
type ending struct {
	Kinds    []string
	Culprits []shoal.Culprit
	Origins  []shoal.Culprit
	Message  string
	Figure   float64
}

var errorKinds = []error{
	shoal.ErrMismatch, shoal.ErrRankLost, shoal.ErrTimeout, shoal.ErrAborted, shoal.ErrClosed, shoal.ErrInvalid,
	shoal.ErrDevice, context.DeadlineExceeded, context.Canceled,
}

func (e ending) is(kind error) bool { return slices.Contains(e.Kinds, kind.Error()) }

func (e ending) ranks() (ranks []int) {
	for _, culprit := range e.Culprits {
		ranks = append(ranks, culprit.Rank)
	}
	slices.Sort(ranks)
	return ranks
}

func (a *actor) perform(c cue) ending {
	if a.ctx = background; c.Deadline > 0 {
		var cancel func()
		a.ctx, cancel = context.WithTimeout(background, c.Deadline)
		defer cancel()
	}
	err := acts[c.Act](a, c)
	if err == nil {
		return ending{Figure: a.figure}
	}
	e := ending{Message: err.Error(), Figure: a.figure}
	for _, kind := range errorKinds {
		if errors.Is(err, kind) {
			e.Kinds = append(e.Kinds, kind.Error())
		}
	}
	if typed, ok := errors.AsType[*shoal.Error](err); ok {
		e.Culprits, e.Origins = typed.Culprits, typed.Origins
	}
	return e
}

var actorRole = defineRole("actor", func() error {
	a := &actor{}
	for c, ok := listen[cue](); ok; c, ok = listen[cue]() {
		say(a.perform(c))
	}
	return nil
})

var (
	nothing = defineAct("nothing", func(*actor, cue) error { return nil })

	// join takes the engine's name.
	join = defineAct("join", func(a *actor, c cue) error {
		var options []shoal.CommOption
		if a.engine = engine(c.Name); a.engine == onGPU {
			options = append(options, shoal.OnGPU(0))
		}
		comm, err := shoal.Init(a.ctx, options...)
		if err == nil {
			a.member, err = newMember(comm, a.engine, 0, defaultMemory)
		}
		return err
	})

	// renew moves to a fresh communicator, which is quicker than a fresh process.
	renew = defineAct("renew", func(a *actor, _ cue) (err error) {
		if a.other == nil {
			a.other = a.Comm
		} else if err := a.Close(); err != nil {
			return err
		}
		a.Comm, err = a.other.Split(a.ctx, 0, 0)
		return err
	})
)

// venue is where ranks run and what connects them.
type venue struct {
	name      string
	engine    engine
	processes bool
	// hosts is how many hosts the ranks are dealt to, which TCP connects; 0 for one.
	hosts int
}

var (
	overSharedMemory = venue{name: "shm", engine: onHost, processes: true}
	overTCP          = venue{name: "tcp", engine: onHost, processes: true, hosts: 64}
	overBoth         = venue{name: "shm+tcp", engine: onHost, processes: true, hosts: 2}
	inOneProcess     = venue{name: "goroutines", engine: onHost}
	inOneGPUContext  = venue{name: "gpu", engine: onGPU}
	inGPUProcesses   = venue{name: "gpu-processes", engine: onGPU, processes: true}
)

func inVenues(t *testing.T, test func(*testing.T, venue), venues ...venue) {
	for _, v := range venues {
		t.Run(v.name, func(t *testing.T) { test(t, v) })
	}
}

type cast struct {
	t *testing.T
	// There is either a process for each rank, or an actor and its endings.
	processes []*process
	actors    []*actor
	endings   []chan ending
}

// open returns ranks that have joined.
func (v venue) open(t *testing.T, size int, env ...string) *cast {
	t.Helper()
	if v.processes {
		if v.engine == onGPU && !realGPU() {
			t.Skip("needs a real GPU: the emulator's memory cannot be shared between processes")
		}
		c := &cast{t: t}
		for rank, place := range jobEnvironments(size) {
			place = append(place, fmt.Sprint("SHOAL_HOSTID=", rank%max(1, v.hosts)), "SHOAL_SECRET=sesame",
				fmt.Sprint("SHOAL_TIMEOUT=", processPatience/2)) // so that a hang explains itself
			c.processes = append(c.processes, actorRole.start(t, nil, append(place, env...)...))
		}
		c.succeed(cue{Act: join, Name: string(v.engine)})
		return c
	}
	for _, setting := range env {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
	c := &cast{t: t}
	for _, m := range newWorld(t, v.engine, size).ranks {
		c.actors, c.endings = append(c.actors, &actor{member: m, engine: v.engine}), append(c.endings, make(chan ending, 1))
	}
	t.Cleanup(func() {
		for _, a := range c.actors {
			a.Abort() // so that a test that fails leaves no kernel waiting
			a.unshare()
		}
	})
	return c
}

func (c *cast) size() int { return len(c.processes) + len(c.actors) }

func (c *cast) except(ranks ...int) (others []int) {
	for rank := range c.size() {
		if !slices.Contains(ranks, rank) {
			others = append(others, rank)
		}
	}
	return others
}

// start cues the ranks, or all if none are given, and returns a function that waits for their endings.
func (c *cast) start(q cue, ranks ...int) (wait func() map[int]ending) {
	if len(ranks) == 0 {
		ranks = c.except()
	}
	for _, rank := range ranks {
		if c.processes != nil {
			c.processes[rank].tell(q)
		} else {
			go func() { c.endings[rank] <- c.actors[rank].perform(q) }()
		}
	}
	return func() map[int]ending {
		c.t.Helper()
		endings := map[int]ending{}
		for _, rank := range ranks {
			endings[rank] = c.ending(rank)
		}
		return endings
	}
}

func (c *cast) ending(rank int) (e ending) {
	c.t.Helper()
	if c.processes != nil {
		return hear[ending](c.processes[rank])
	}
	select {
	case e = <-c.endings[rank]:
	case <-time.After(processPatience):
		c.t.Fatalf("rank %d hangs", rank)
	}
	return e
}

func (c *cast) succeed(q cue, ranks ...int) map[int]ending {
	c.t.Helper()
	endings := c.start(q, ranks...)()
	c.wantSuccess(endings)
	return endings
}

func (c *cast) wantSuccess(endings map[int]ending) {
	c.t.Helper()
	for rank, e := range endings {
		if e.Message != "" {
			c.t.Errorf("rank %d: %s", rank, e.Message)
		}
	}
	if c.t.Failed() {
		c.t.FailNow()
	}
}

func (c *cast) pid(rank int) int {
	if c.processes == nil {
		return os.Getpid()
	}
	return c.processes[rank].pid()
}

// wantBlame wants errors of a kind that name exactly the culprits, each with its host and pid.
func (c *cast) wantBlame(endings map[int]ending, kind error, culprits ...int) {
	c.t.Helper()
	host, err := os.Hostname()
	must(c.t, err)
	for rank, e := range endings {
		if !e.is(kind) || !slices.Equal(e.ranks(), culprits) {
			c.t.Fatalf("rank %d blames %v, want %q for %v: %q", rank, e.ranks(), kind, culprits, e.Message)
		}
		for _, culprit := range e.Culprits {
			name := fmt.Sprintf("rank %d (%s, pid %d)", culprit.Rank, host, c.pid(culprit.Rank))
			if culprit.Group != "" {
				name = blame.Culprit(culprit).String()
			}
			if culprit.Host != host || culprit.PID != c.pid(culprit.Rank) || !strings.Contains(e.Message, name) {
				c.t.Fatalf("rank %d names %+v, want %s: %q", rank, culprit, name, e.Message)
			}
		}
	}
}

func (c *cast) wantWords(endings map[int]ending, words ...string) {
	c.t.Helper()
	for rank, e := range endings {
		for _, word := range words {
			if !strings.Contains(e.Message, word) {
				c.t.Fatalf("rank %d does not say %q: %q", rank, word, e.Message)
			}
		}
	}
}

// within wants the endings in time. It counts naps rather than reading the clock: when the machine is
// overloaded they stretch, as everything that the ranks do does.
func (c *cast) within(limit time.Duration, wait func() map[int]ending) map[int]ending {
	c.t.Helper()
	const nap = 5 * time.Millisecond
	var naps atomic.Int64
	var over atomic.Bool
	defer over.Store(true)
	start := time.Now()
	go func() {
		for ; !over.Load(); naps.Add(1) {
			time.Sleep(nap)
		}
	}()
	endings := wait()
	if c.t.Logf("took %v", time.Since(start).Round(time.Millisecond)); time.Duration(naps.Load())*nap > limit {
		c.t.Errorf("that is more than %v: %v", limit, endings)
	}
	return endings
}
