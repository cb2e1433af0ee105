//go:build shoal_wrap

package test

import (
	"errors"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// startBelowTheWrap moves every count at once: the narrower ones, and the period of the ll flags, wrap
// where the 64-bit ones do.
func startBelowTheWrap(t *testing.T, distance uint64) {
	call.FirstCount = -distance
	t.Cleanup(func() { call.FirstCount = 0 })
}

func TestCountsPassOverTheirWrap(t *testing.T) {
	const distance, size = 3 * plan.Depth, 3
	startBelowTheWrap(t, distance)
	bothEngines(t, func(t *testing.T, e engine) {
		for _, protocol := range protocols {
			t.Run(protocol.String(), func(t *testing.T) {
				w, rng := newWorld(t, e, size), rand.New(rand.NewPCG(scheduleSeed, 0))
				for i := range 4 * distance {
					tr := trial{Collective: plan.AllReduce, Algorithm: algorithms[i%len(algorithms)], Protocol: protocol, Type: shoal.Int32}
					w.run(t, complete(rng, tr, size, 96<<10))
				}
				if count := w.ranks[0].Stats().Collectives; count > math.MaxInt64 {
					t.Errorf("the count of calls is still %d", count)
				}
			})
		}
	})
}

func TestFusedGroupsPassOverTheWrap(t *testing.T) {
	startBelowTheWrap(t, 2*plan.Depth)
	w, rng := newWorld(t, onGPU, 2), rand.New(rand.NewPCG(scheduleSeed, 0))
	for range 4 * plan.Depth {
		one := trial{Collective: plan.AllReduce, Protocol: shoal.LL, Type: shoal.Int32, Count: 1 + rng.IntN(300), Seed: rng.Uint64()}.write(2)
		w.each(t, func(m *member) error { return playFused(m, []*script{one, one}, false) })
	}
}

func TestSharedMemoryPassesOverTheWrap(t *testing.T) {
	startBelowTheWrap(t, 70) // more than the longest backlog
	callAroundEverySlotLength(t)
}

func TestTransfersPassOverTheWrap(t *testing.T) {
	startBelowTheWrap(t, 2*plan.Depth)
	bothEngines(t, func(t *testing.T, e engine) {
		w := newWorld(t, e, 2)
		for i := range byte(5 * plan.Depth) {
			sent, received := w.ranks[0].place(shoal.Uint8, []byte{i}), w.ranks[1].take(1)
			w.each(t, func(m *member) error {
				if m.Rank() == 0 {
					return m.Send(background, sent, 1)
				}
				return m.Recv(background, received, 0)
			})
			must(t, sameBytes(w.ranks[1].read(received), []byte{i}))
		}
	})
}

func TestBlameIsRightAtTheWrap(t *testing.T) {
	const distance = 2 * plan.Depth
	startBelowTheWrap(t, distance)
	inVenues(t, func(t *testing.T, v venue) {
		c := v.open(t, 3)
		for range distance - 1 { // so that the call that is missed has the number 0
			c.succeed(cue{Act: sumOnce, Count: 8})
		}
		c.wantBlame(c.start(cue{Act: sumOnce, Count: 8, Deadline: deadline}, 0, 1)(), shoal.ErrTimeout, 2)
	}, inOneProcess, inOneGPUContext)
}

// On a GPU a header can overtake the buffers' locations. Staged calls come first, so that one of the meetings finds
// memory that was never written just as the count of messages wraps.
func TestLocationsMayTrailTheirHeaderAtTheWrap(t *testing.T) {
	const locations, header = "post_locations(link, location);", "post_header(link, link.sent++, signature ^ kOffersBuffers);"
	defer alterKernels(t, "registered.cuh", locations+"\n    "+header, `
		post_header(link, link.sent, signature ^ kOffersBuffers);
		for (u64 start = nanoseconds(); comm.rank == 0 && nanoseconds() - start < 20000000;) spin_pause();
		`+locations+"link.sent++;")()
	t.Setenv("SHOAL_MAX_BLOCKS", "1")
	// A staged call writes two headers and skips a queue's worth. As in a real job, every header is written before the wrap.
	const stagedCounts = 2 * (2 + plan.Depth)
	for distance := range uint64(plan.Depth) {
		startBelowTheWrap(t, stagedCounts+1+distance)
		w := newWorld(t, onGPU, 2)
		w.each(t, func(m *member) error {
			allocated, err := m.Alloc(background, shoal.Uint8, 1<<20)
			ordinary := m.memory
			defer func() { m.memory = ordinary }()
			for i := range 2 + plan.Depth {
				if i == 2 {
					m.memory, m.used = allocated, 4096
				}
				tr := fusedAllReduce(4 * i)
				tr.Type, tr.Count = shoal.Int32, 64
				err = errors.Join(err, m.play(tr))
			}
			return err
		})
		must(t, w.close())
	}
}
