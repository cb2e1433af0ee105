package test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/status"
)

// order is what every rank of one process of a large job is to do.
type order struct {
	Do string
	// To join, the process takes Count ranks from First, of Size in all.
	ID                 shoal.ID
	First, Count, Size int
	// Odd is the rank that does not call, calls something else or is left out.
	Odd      int
	Deadline time.Duration
}

// manyRanks answers each order with the distinct outcomes of its ranks, in which "" is success.
var manyRanks = defineRole("many ranks", func() error {
	var comms []*shoal.Comm
	for o, ok := listen[order](); ok; o, ok = listen[order]() {
		if o.Do == "id" {
			id, err := shoal.NewID()
			if err != nil {
				return err
			}
			say(id)
			continue
		}
		if o.Do == "join" {
			comms = make([]*shoal.Comm, o.Count)
		}
		outcomes := make([]string, len(comms))
		var logging sync.Once
		var calls sync.WaitGroup
		for i := range comms {
			calls.Go(func() {
				if err := o.obey(&comms[i], o.First+i); err != nil {
					outcomes[i] = outcomeOf(err)
					logging.Do(func() { fmt.Fprintln(os.Stderr, err) })
				}
			})
		}
		calls.Wait()
		slices.Sort(outcomes)
		say(slices.Compact(outcomes))
	}
	return nil
})

// dozing makes a waiting rank look less often. A thousand that each woke a hundred times a second would leave a small
// machine no time for their work.
type dozing struct{ context.Context }

func (dozing) Idle() time.Duration {
	time.Sleep(50 * time.Millisecond)
	return time.Microsecond
}

// outcomeOf puts an error with one culprit in a form that is the same on all ranks.
func outcomeOf(err error) string {
	failure, ok := errors.AsType[*shoal.Error](err)
	if !ok || len(failure.Culprits) != 1 {
		return err.Error()
	}
	kind, _, _ := strings.Cut(err.Error(), ": rank")
	kind, _, _ = strings.Cut(kind, ": as ")
	return fmt.Sprint(strings.TrimPrefix(kind, "shoal: "), ": ", failure.Culprits[0].Rank)
}

func (o order) obey(comm **shoal.Comm, joinAs int) (err error) {
	c, ctx := *comm, background
	if o.Deadline > 0 {
		var cancel func()
		ctx, cancel = context.WithTimeout(ctx, o.Deadline)
		defer cancel()
	}
	ctx = dozing{ctx}
	var child *shoal.Comm
	switch {
	case o.Do == "join":
		host := map[string]string{"SHOAL_HOSTID": fmt.Sprint("host", joinAs/8)}
		*comm, err = shoal.Join(config.WithDefaults(ctx, host), o.ID, joinAs, o.Size)
		return err
	case o.Do == "close" || o.Do == "shrink" && c.Rank() == o.Odd:
		*comm = nil
		return c.Close()
	case c == nil || o.Do == "withhold" && c.Rank() == o.Odd:
		return nil
	case o.Do == "differ" && c.Rank() == o.Odd:
		return c.Barrier(ctx)
	case o.Do == "split": // into the same ranks, in reverse
		child, err = c.Split(ctx, 0, -c.Rank())
	case o.Do == "shrink":
		child, err = c.Shrink(ctx, []int{o.Odd})
	default:
		return sumRanks(ctx, c)
	}
	if err != nil {
		return err
	}
	*comm = child
	return c.Close()
}

func sumRanks(ctx context.Context, c *shoal.Comm) error {
	values := []int32{int32(c.Rank()), 1}
	if err := c.AllReduce(ctx, shoal.Slice(values), shoal.Slice(values), shoal.Sum); err != nil {
		return err
	}
	if n := int32(c.Size()); values[0] != n*(n-1)/2 || values[1] != n {
		return fmt.Errorf("the sums are %v", values)
	}
	return nil
}

// largeJob has hosts of 8 ranks. Ranks 0 and 1 have processes of their own, which shows what they cost. They are the
// busiest: rank 0 is the root of every tree, and rank 1, which also joins early, is a relay just below it.
type largeJob struct {
	t         *testing.T
	processes []*process
}

const loners = 2

func joinLargeJob(t *testing.T, size int) largeJob {
	const most = 128 // ranks in a process
	var limit syscall.Rlimit
	if must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit)); raceDetector || limit.Cur < 16384 {
		t.Skip("needs full speed, and ulimit -n of 16384")
	}
	job, o := largeJob{t: t}, order{Do: "join", Size: size}
	for ; o.First < size; o.First += o.Count {
		if o.Count = min(most, size-o.First); o.First < loners {
			o.Count = 1
		}
		p := manyRanks.start(t, nil, "SHOAL_TIMEOUT=5m", "SHOAL_PEER_TIMEOUT=1h", "NCCL_NET=Socket")
		if o.First < loners {
			p.tell(order{Do: "id"}) // rank 1's only shows that it has started
			if id := hear[shoal.ID](p); o.First == 0 {
				o.ID = id
			}
		}
		p.tell(o)
		job.processes = append(job.processes, p)
	}
	job.expect("join", job.processes)
	return job
}

// run requires every rank to succeed or to have the given outcome, and some rank to have it.
func (job largeJob) run(o order, processes []*process, outcome ...string) {
	job.t.Helper()
	for _, p := range processes {
		p.tell(o)
	}
	job.expect(o.Do, processes, outcome...)
}

func (job largeJob) expect(what string, processes []*process, outcome ...string) {
	job.t.Helper()
	start := time.Now()
	for _, p := range processes {
		got := slices.DeleteFunc(hear[[]string](p), func(outcome string) bool { return outcome == "" })
		if !slices.Equal(got, outcome) {
			job.t.Fatalf("%s: got %.2000q, want %q", what, got[:min(len(got), 3)], outcome)
		}
	}
	job.t.Logf("%s took %v", what, time.Since(start))
}

// procNumber reads a field of one of the kernel's files about a process.
func procNumber(t *testing.T, p *process, file, field string) int {
	text, err := os.ReadFile(fmt.Sprint("/proc/", p.pid(), "/", file))
	words := strings.Fields(string(text))
	i := slices.Index(words, field+":")
	if err != nil || i < 0 {
		t.Skipf("this kernel has no %s in /proc/PID/%s", field, file)
	}
	n, err := strconv.Atoi(words[i+1])
	must(t, err)
	return n
}

func TestAJobOf1024Ranks(t *testing.T) {
	const size = 1024
	job := joinLargeJob(t, size)
	var before [loners]int
	// A star would move size times as many bytes for each rank, and hold size sockets.
	wantCheap := func(what string, bytesForEachRank int) {
		t.Helper()
		for rank, p := range job.processes[:loners] {
			total := procNumber(t, p, "io", "rchar") + procNumber(t, p, "io", "wchar")
			// The table of descriptors doubles when it is full, and never shrinks.
			moved, descriptors := total-before[rank], procNumber(t, p, "status", "FDSize")
			t.Logf("%s: rank %d moved %d bytes, and has never had more than %d descriptors", what, rank, moved, descriptors)
			if before[rank] = total; moved > size*bytesForEachRank || descriptors > size/2 {
				t.Errorf("want at most %d and %d", size*bytesForEachRank, size/2)
			}
		}
	}
	wantCheap("joining", 16<<10)
	job.run(order{Do: "sum"}, job.processes)
	wantCheap("an all-reduce", 4<<10)
	job.run(order{Do: "close"}, job.processes[loners:])
	wantCheap("hearing the others close", 2<<10)
	job.run(order{Do: "close"}, job.processes[:loners])
}

func TestALargeJobAsksOnceWhoIsLate(t *testing.T) {
	const size, odd = 256, 200
	job := joinLargeJob(t, size)
	job.run(order{Do: "sum"}, job.processes)
	before := procNumber(t, job.processes[1], "io", "syscw")
	job.run(order{Do: "withhold", Odd: odd, Deadline: time.Second}, job.processes, fmt.Sprint("timed out: ", odd))
	// To ask every rank would take four writes for each, and to answer them three more.
	if writes := procNumber(t, job.processes[1], "io", "syscw") - before; writes > 3*size {
		t.Errorf("rank 1 wrote %d times", writes)
	} else {
		t.Logf("rank 1 wrote %d times", writes)
	}
}

func TestALargeJobSplitsFailsAndShrinks(t *testing.T) {
	const size, odd = 100, 40
	job := joinLargeJob(t, size)
	job.run(order{Do: "split"}, job.processes)
	job.run(order{Do: "sum"}, job.processes)
	found, err := status.Find(t.Context(), job.processes[0].pid())
	must(t, err)
	if c := found.Summarize().Communicators; len(c) != 1 || len(c[0].Ranks) != size ||
		slices.ContainsFunc(c[0].Ranks, func(r status.Rank) bool { return r.Collectives != 1 }) {
		t.Errorf("the status is %v", c)
	}
	job.run(order{Do: "differ", Odd: odd}, job.processes, fmt.Sprint("the ranks' calls do not match: ", odd))
	job.run(order{Do: "shrink", Odd: odd}, job.processes)
	job.run(order{Do: "sum"}, job.processes)
	job.run(order{Do: "close"}, job.processes)
}

// The rank that would ask for all the others is the one that is stopped.
func TestALargeJobNamesAStoppedRankZero(t *testing.T) {
	job := joinLargeJob(t, 100)
	job.run(order{Do: "sum"}, job.processes)
	job.processes[0].signal(syscall.SIGSTOP)
	job.run(order{Do: "sum", Deadline: time.Second}, job.processes[1:], "timed out: 0")
}

func TestALargeSplitNamesAStoppedRelay(t *testing.T) {
	job := joinLargeJob(t, 100)
	job.processes[1].signal(syscall.SIGSTOP)
	job.run(order{Do: "split", Deadline: 3 * time.Second}, slices.Delete(slices.Clone(job.processes), 1, 2), "timed out: 1")
}

func TestALargeJobNamesARankThatClosesTooSoon(t *testing.T) {
	job := joinLargeJob(t, 100)
	job.run(order{Do: "sum"}, job.processes)
	job.run(order{Do: "close"}, job.processes[1:2])
	job.run(order{Do: "sum"}, slices.Delete(slices.Clone(job.processes), 1, 2), "a rank is gone: 1")
}
