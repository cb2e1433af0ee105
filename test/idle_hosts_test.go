package test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
	"github.com/shoal/shoal/internal/plan"
)

// keptDescriptors is what docs/hosts.md allows a process's idle connections, and a few that come and go.
const keptDescriptors = 128 + 8

// idler is a communicator with a call that it repeats. On a GPU that is a graph, of whose replays the host hears nothing.
type idler struct {
	member
	calls *replayable
	graph driver.Graph
}

func newIdler(parent *member, graphs bool) (_ *idler, err error) {
	i := &idler{member: *parent}
	if i.Comm, err = parent.Split(background, 0, 0); err != nil {
		return nil, err
	}
	if i.used = 0; graphs {
		i.calls = newReplayable(&i.member, []trial{{Collective: plan.AllReduce, Type: shoal.Int32, Count: 99}})
		i.graph, err = i.device.Capture(i.stream, func() error { return i.calls.queue(&i.member) })
	}
	return i, cmp.Or(err, i.Barrier(background))
}

func (i *idler) work(seed uint64) error {
	if i.used = 0; i.calls == nil {
		return i.play(trial{Collective: plan.AllReduce, Type: shoal.Int32, Count: 99, Seed: seed})
	}
	return i.calls.check(&i.member, seed, func() error { return i.device.Replay(i.graph, i.stream) })
}

func (i *idler) close() (err error) {
	if i.calls != nil {
		err = i.device.DestroyGraph(i.graph)
	}
	return errors.Join(err, i.Close())
}

// comeToRest waits until the process has few wake-ups and descriptors. One proxy that looks for itself wakes a thousand
// times a second, and one adapter that is checked, fifty.
func comeToRest(mostDescriptors int) error {
	for start := time.Now(); ; {
		before := wakeUps()
		time.Sleep(time.Second)
		woken, held := wakeUps()-before, openDescriptors()
		if woken < 100 && held <= mostDescriptors {
			return nil
		}
		if time.Since(start) > processPatience/2 {
			return fmt.Errorf("an idle rank wakes %.0f times a second, and holds %d descriptors where %d are allowed", woken, held, mostDescriptors)
		}
	}
}

// reportCost prints what the process takes while it is idle.
func reportCost(rank int, pause, span time.Duration) {
	busy := openDescriptors()
	time.Sleep(pause)
	woken, used := wakeUps(), processorTime()
	time.Sleep(span)
	fmt.Fprintf(os.Stderr, "rank %d: %.2f%% of a core, %.0f wake-ups a second, %d descriptors (%d just after the calls)\n", rank,
		100*(processorTime()-used).Seconds()/span.Seconds(), (wakeUps()-woken)/span.Seconds(), openDescriptors(), busy)
}

// idleBetweenCalls needs a process for each rank. SHOAL_TEST_IDLE_PAUSE has it measure, and not assert.
func idleBetweenCalls(m *member) (err error) {
	count, _ := strconv.Atoi(os.Getenv("SHOAL_TEST_IDLERS"))
	if err := m.Barrier(background); err != nil {
		return err
	}
	mostDescriptors, idlers := openDescriptors(), make([]*idler, count)
	for n := range idlers {
		if idlers[n], err = newIdler(m, os.Getenv("SHOAL_TEST_GRAPHS") != ""); err != nil {
			return err
		}
	}
	work := func(seed uint64) (err error) {
		start := time.Now()
		for _, i := range idlers {
			err = cmp.Or(err, i.work(seed))
		}
		fmt.Fprintf(os.Stderr, "rank %d: a call in each communicator took %v\n", m.Rank(), time.Since(start)/time.Duration(count))
		return cmp.Or(err, m.Barrier(background))
	}
	if err := work(1); err != nil {
		return err
	}
	switch os.Getenv("SHOAL_NET") {
	case "tcp":
		mostDescriptors += keptDescriptors
	case "plugin": // whose descriptors are its own
		mostDescriptors = openDescriptors()
	}
	if pause, _ := time.ParseDuration(os.Getenv("SHOAL_TEST_IDLE_PAUSE")); pause > 0 {
		reportCost(m.Rank(), pause, pause/2)
	} else if err := comeToRest(mostDescriptors); err != nil {
		return err
	}
	if err := errors.Join(m.Barrier(background), work(2), work(3)); err != nil {
		return err
	}
	for _, i := range idlers {
		err = errors.Join(err, i.close())
	}
	return err
}

func init() { exercises["idle"] = idleBetweenCalls }

// runIdleJob has two hosts of one rank, which makes its calls on the "host", on a "gpu", or in "graphs".
func runIdleJob(t *testing.T, network, calls string, communicators int, env ...string) (log string) {
	env = append(env, "SHOAL_TEST_EXERCISE=idle", "SHOAL_NET="+network, fmt.Sprint("SHOAL_TEST_IDLERS=", communicators))
	if network == "plugin" {
		env = append(env, "NCCL_NET_PLUGIN="+plugintest.Build(t, 12).Path)
	}
	e := onGPU
	switch calls {
	case "host":
		e = onHost
	case "graphs":
		env = append(env, "SHOAL_TEST_GRAPHS=1")
	}
	return runOnHosts(t, []map[int]engine{{0: e}, {1: e}}, env...)
}

func TestCommunicatorsRestBetweenHostsAndWorkAgain(t *testing.T) {
	t.Run("tcp/graphs", func(t *testing.T) { runIdleJob(t, "tcp", "graphs", 40, "SHOAL_SOCKET_IDLE_TIME=1s") })
	t.Run("plugin/gpu", func(t *testing.T) { runIdleJob(t, "plugin", "gpu", 6) })
}

// TestCostOfIdleCommunicatorsBetweenHosts only measures.
func TestCostOfIdleCommunicatorsBetweenHosts(t *testing.T) {
	if !*measureCost {
		t.Skip("needs -cost")
	}
	for _, network := range []string{"tcp", "plugin"} {
		for _, calls := range []string{"host", "gpu", "graphs"} {
			t.Run(network+"/"+calls, func(t *testing.T) {
				pause := cmp.Or(os.Getenv("SHOAL_TEST_IDLE_PAUSE"), "45s")
				t.Log("\n" + runIdleJob(t, network, calls, 300, "SHOAL_TEST_IDLE_PAUSE="+pause))
			})
		}
	}
}

// The pause is longer than the threads of windows stay awake.
func TestAReplayedPutWakesThreadsThatRest(t *testing.T) {
	useNet(t, "tcp")
	t.Setenv("NCCL_P2P_DISABLE", "1")
	const length = 100_000
	w := newWorld(t, onGPU, 2)
	windows, guarded := w.openUneven(t, length)
	origin, target := w.ranks[1], w.ranks[0]
	src := origin.take(length)
	graph, err := origin.device.Capture(origin.stream, func() error {
		return windows[1].PutSignal(background, src, 0, 0, shoal.Signal{}, shoal.OnStream(origin.stream))
	})
	must(t, err)
	for round := range 2 {
		data := letter(1, 0, round, length)
		origin.write(src, data)
		time.Sleep(400 * time.Millisecond)
		must(t, errors.Join(origin.device.Replay(graph, origin.stream), target.WaitSignal(background, oneSignalFrom(1)),
			origin.Wait(background, origin.stream), sameBytes(target.read(guarded[0])[:length], data)))
	}
	must(t, origin.device.DestroyGraph(graph))
}
