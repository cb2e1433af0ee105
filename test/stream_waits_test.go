package test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/reduce"
)

// Processes that share a real GPU without MPS wait on their streams by themselves, in TestRanksAsProcesses and the
// TestGPUFault tests. Here goroutines are made to.
func TestStreamWaits(t *testing.T) {
	if realGPU() {
		t.Skip("a stream that waits would hold up the peers that share its context's queues")
	}
	t.Setenv("SHOAL_STREAM_WAITS", "1")
	t.Run("every plan", func(t *testing.T) {
		for size, blocks := range map[int]string{2: "1", 5: "3"} {
			t.Setenv("SHOAL_MAX_BLOCKS", blocks)
			w, rng := newWorld(t, onGPU, size), rand.New(rand.NewPCG(scheduleSeed, uint64(size)))
			for tr := range combinations {
				if tr.Protocol == shoal.Simple {
					tr.Type = shoal.Type(rng.IntN(int(reduce.NumTypes)))
					w.run(t, complete(rng, tr, size, 2<<20)).checkTraffic(t)
				}
			}
			must(t, w.close())
		}
	})
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	t.Run("graphs", func(t *testing.T) {
		newWorld(t, onGPU, 3).each(t, func(m *member) error { return replayGraphs(m, 6) })
	})
	t.Run("transfers", func(t *testing.T) { newWorld(t, onGPU, 3).each(t, exchangeLetters) })
	t.Run("between compressed calls", func(t *testing.T) {
		newWorld(t, onGPU, 3).each(t, func(m *member) (err error) {
			marks, zeros := m.place(shoal.Uint8, bytes.Repeat([]byte{byte(m.Rank())}, 1<<20)), m.place(shoal.Float32, make([]byte, 1<<20))
			for root := range m.Size() {
				err = errors.Join(err,
					m.AllReduce(background, zeros, zeros, shoal.Sum, shoal.WithCompression(shoal.CompressInt8), shoal.OnStream(m.stream)),
					m.Broadcast(background, marks, marks, (root+1)%m.Size(), shoal.OnStream(m.stream)))
			}
			return errors.Join(err, m.Wait(background, m.stream), sameBytes(m.read(marks), bytes.Repeat([]byte{1}, 1<<20)))
		})
	})
	t.Run("captured group", TestCapturedGroup)
	t.Run("counts on the device", TestGraphFollowsCountsOnTheDevice)
	t.Run("mismatch", TestMismatchInAReplayedGraph)
	t.Run("abort", TestAbortEndsQueuedKernels)
	for _, q := range []cue{{Act: sumOnce, Count: 4096, Deadline: deadline}, {Act: receive, Rank: 2, Deadline: deadline}} {
		t.Run("missing from "+string(q.Act), func(t *testing.T) { inOneGPUContext.open(t, 4).checkMissing(q, deadline) })
	}
}

// exchangeLetters sends every rank more than its links buffer.
func exchangeLetters(m *member) error {
	var group shoal.Group
	m.used = 0
	check, err := postAll(m, &group, []int{500_000, 0, 33})
	if err == nil {
		err = group.Run(background)
	}
	if err != nil {
		return err
	}
	return check()
}
