package test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// replayable is a sequence of calls, staged once, whose data can be drawn afresh.
type replayable struct {
	trials   []trial
	stagings []staging
	calls    []func(...shoal.Option) error
	at       []int // where in the rank's memory each is staged
}

func newReplayable(m *member, trials []trial) *replayable {
	r := &replayable{trials: trials}
	for _, tr := range trials {
		s := tr.write(m.Size())
		r.at = append(r.at, m.used)
		r.stagings = append(r.stagings, s.stage(m))
		r.calls = append(r.calls, s.prepare(m, r.stagings[len(r.stagings)-1]))
	}
	return r
}

func (r *replayable) queue(m *member) error {
	for _, call := range r.calls {
		if err := call(shoal.OnStream(m.stream)); err != nil {
			return err
		}
	}
	return nil
}

// check gives the calls new inputs and poisoned outputs, runs them, and compares the results.
func (r *replayable) check(m *member, seed uint64, run func() error) error {
	used := m.used
	for i, tr := range r.trials {
		tr.Seed, m.used = seed+uint64(i), r.at[i]
		r.stagings[i] = tr.write(m.Size()).stage(m)
	}
	m.used = used
	if err := errors.Join(run(), m.Wait(background, m.stream)); err != nil {
		return err
	}
	for _, st := range r.stagings {
		if err := st.verify(m); err != nil {
			return err
		}
	}
	return nil
}

// replayGraphs alternates two graphs and eager calls, whose sizes take every kernel and many numbers of blocks.
func replayGraphs(m *member, rounds int) error {
	allReduce := func(count int, a shoal.Algorithm, p shoal.Protocol) trial {
		return trial{Collective: plan.AllReduce, Type: shoal.BFloat16, Count: count, Algorithm: a, Protocol: p}
	}
	m.used = 0
	sequences := []*replayable{
		newReplayable(m, []trial{
			allReduce(3, 0, 0), allReduce(40_001, shoal.DDATree, shoal.Simple), allReduce(700, shoal.DDAFlat, shoal.LL),
			{Collective: plan.Broadcast, Type: shoal.Int32, Count: 999, Root: 1},
		}),
		newReplayable(m, []trial{
			allReduce(1001, shoal.DDATree, shoal.LL), allReduce(5000, shoal.Ring, shoal.LL128),
			{Collective: plan.AllGather, Type: shoal.Uint8, Count: 1234, Protocol: shoal.LL},
		}),
		newReplayable(m, []trial{allReduce(9001, shoal.Tree, shoal.Simple)}),
	}
	// Capturing comes first, so that it is also each plan's first use.
	var graphs []driver.Graph
	for _, r := range sequences[:2] {
		graph, err := m.device.Capture(m.stream, func() error { return r.queue(m) })
		if err != nil {
			return err
		}
		graphs = append(graphs, graph)
	}
	if err := m.Barrier(background); err != nil {
		return err
	}
	order := rand.New(rand.NewPCG(1, 2))
	for round := range rounds {
		which, eager := order.IntN(len(sequences)), order.IntN(4) == 0
		run := func() error {
			if eager || which >= len(graphs) {
				return sequences[which].queue(m)
			}
			return m.device.Replay(graphs[which], m.stream)
		}
		if err := sequences[which].check(m, uint64(100*round), func() error { return m.inStep(run) }); err != nil {
			return err
		}
	}
	return errors.Join(m.Barrier(background), m.device.DestroyGraph(graphs[0]), m.device.DestroyGraph(graphs[1]))
}

func TestGraphReplaysSeeNoStaleData(t *testing.T) {
	rounds := 24
	if testing.Short() { // as under memcheck
		rounds = 6
	}
	for _, size := range []int{2, 5} {
		w := newWorld(t, onGPU, size)
		w.each(t, func(m *member) error { return replayGraphs(m, rounds) })
		must(t, w.close())
	}
}

// queueBackToBack waits only at the end: a rank that is far ahead must not overwrite what a slower one
// has yet to read. With hop, calls move between two streams, and the library has to keep them in order.
func queueBackToBack(m *member, hop bool) error {
	const calls, count = 60, 257
	other, err := m.device.NewStream(true)
	if err != nil {
		return err
	}
	streams := []uintptr{m.stream, m.stream}
	if hop {
		streams[0] = other
	}
	m.used = 0
	var inputs [][][]byte
	var buffers []shoal.Buffer
	rng := rand.New(rand.NewPCG(9, 10))
	for i := range calls {
		inputs = append(inputs, oracle.Exact(rng, reduce.Int32, reduce.Sum, m.Size(), count>>(i%3*3)))
		buffers = append(buffers, m.place(shoal.Int32, inputs[i][m.Rank()]))
	}
	protocols := []shoal.Protocol{shoal.LL, shoal.Simple}
	err = m.Barrier(background)
	for i, b := range buffers {
		err = errors.Join(err, m.AllReduce(background, b, b, shoal.Sum, shoal.OnStream(streams[i/3%2]),
			shoal.WithAlgorithm(algorithms[i/4%2]), shoal.WithProtocol(protocols[i/16%2])))
	}
	err = errors.Join(err, m.Wait(background, m.stream), m.Barrier(background), m.device.DestroyStream(other))
	for i, b := range buffers {
		err = errors.Join(err, sameBytes(m.read(b), oracle.Reduce(reduce.Int32, reduce.Sum, inputs[i])))
	}
	return err
}

// On a real GPU, ranks that share a context must keep to one stream each. TestRanksAsProcesses hops there.
func TestQueuedCallsBackToBack(t *testing.T) {
	newWorld(t, onGPU, 3).each(t, func(m *member) error { return queueBackToBack(m, !realGPU()) })
}

// Counts in device memory are read when the kernel runs, so one graph serves any routing.
func TestGraphFollowsCountsOnTheDevice(t *testing.T) {
	const room = 300
	w := newWorld(t, onGPU, 3)
	w.each(t, func(m *member) error {
		rank, size := m.Rank(), m.Size()
		src := m.place(shoal.Uint8, bytes.Repeat([]byte{byte(rank + 1)}, size*room))
		dst, sendCounts, recvCounts := m.take(size*room), m.take(8*size).As(shoal.Int64), m.take(8*size).As(shoal.Int64)
		offsets := m.place(shoal.Int64, bytesOf(0, room, 2*room))
		graph, err := m.device.Capture(m.stream, func() error {
			return errors.Join(
				m.AllToAll(background, recvCounts, sendCounts, shoal.OnStream(m.stream)),
				m.AllToAllV(background, dst, src, shoal.Layout{Counts: recvCounts, Offsets: offsets},
					shoal.Layout{Counts: sendCounts, Offsets: offsets}, shoal.OnStream(m.stream)))
		})
		err = errors.Join(err, m.Barrier(background))
		for round := 0; round < 4 && err == nil; round++ {
			routed := func(from, to int) int { return (round*131 + from*77 + to*210) % room * ((round + from + to) % 3) / 2 }
			m.write(sendCounts, bytesOf(routed(rank, 0), routed(rank, 1), routed(rank, 2)))
			want := make([]byte, size*room)
			m.write(dst, want)
			for from := range size {
				copy(want[from*room:], bytes.Repeat([]byte{byte(from + 1)}, routed(from, rank)))
			}
			// Under compute-sanitizer a copy waits for the peers' kernels, so all ranks finish theirs first.
			err = errors.Join(m.Barrier(background), m.device.Replay(graph, m.stream), m.Wait(background, m.stream), sameBytes(m.read(dst), want))
		}
		return errors.Join(err, m.Barrier(background), m.device.DestroyGraph(graph))
	})
}
