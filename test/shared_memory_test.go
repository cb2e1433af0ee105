package test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// multicastRanks is the smallest host on which all-reduces and all-gathers use the multicast queues too.
const multicastRanks = 6

// Calls through multicast queues, spare slots and a link's own slots follow each other, with lengths on both sides of
// each slot's.
func TestHostCallsAroundEverySlotLength(t *testing.T) {
	if raceDetector {
		t.Skip("TestSharedMemoryPassesOverTheWrap makes the same calls there")
	}
	callAroundEverySlotLength(t)
}

func callAroundEverySlotLength(t *testing.T) {
	lengths := []int{0, 1, 32, 33, 2048, 2049, 16 << 10, 16<<10 + 1, 32 << 10, 32<<10 + 1, 64 << 10, 64<<10 + 1, 170_001}
	for _, size := range []int{2, multicastRanks} {
		w, rng := newWorld(t, onHost, size), rand.New(rand.NewPCG(scheduleSeed, uint64(size)))
		for _, i := range rng.Perm(len(lengths) * len(collectives)) {
			tr := trial{
				Collective: collectives[i/len(lengths)], Type: shoal.Uint8, Count: lengths[i%len(lengths)],
				InPlace: rng.Uint64() * uint64(i%2), Misaligned: rng.Uint64(), Seed: rng.Uint64(),
			}
			if tr.Collective.Rooted() {
				tr.Root = rng.IntN(size)
			}
			if tr.Collective == plan.AllReduce {
				tr.Algorithm = shoal.DDAFlat
				w.run(t, tr).checkTraffic(t)
				tr.Algorithm = shoal.DDATree
			}
			w.run(t, tr).checkTraffic(t)
		}
	}
}

// The root makes more calls than a link holds before any peer makes one, so its broadcasts cannot have used the links.
func TestABroadcastLeavesTheLinksFree(t *testing.T) {
	const callsOfEachKind = 48
	ahead := make(chan struct{})
	newWorld(t, onHost, 3).each(t, func(m *member) (err error) {
		if m.Rank() == 0 {
			defer close(ahead)
		} else {
			<-ahead
		}
		for i := range int32(callsOfEachKind) {
			src, got := []int32{i, i, i}, []int32{-1, -1}
			err = errors.Join(err, m.Broadcast(background, shoal.Slice(got[:1]), shoal.Slice(src[:1]), 0),
				m.Scatter(background, shoal.Slice(got[1:]), shoal.Slice(src), 0))
			if err == nil && (got[0] != i || got[1] != i) {
				t.Errorf("in round %d, rank %d got %v", i, m.Rank(), got)
			}
		}
		return err
	})
}

// Two roots wait for nobody, and the next call uses other queues than those with their unread messages.
func TestTwoRootsAreFoundOutByTheNextCall(t *testing.T) {
	wantMismatchOnAHost(t, "broadcast(", func(m *member, data shoal.Buffer) error {
		one := data.Sub(multicastRanks, multicastRanks+1)
		return errors.Join(m.Broadcast(background, one, one, m.Rank()%2), m.ReduceScatter(background, one, data.Sub(0, multicastRanks), shoal.Sum))
	})
	wantMismatchOnAHost(t, "scatter(", func(m *member, data shoal.Buffer) error {
		one := data.Sub(multicastRanks, multicastRanks+1)
		return errors.Join(m.Scatter(background, one, data.Sub(0, multicastRanks), m.Rank()%2), m.AllReduce(background, one, one, shoal.Sum))
	})
}

// The odd rank's count gives it a one-shot multicast like the others', a two-shot one, or a call through the links.
func TestMulticastsThatDifferAreAMismatch(t *testing.T) {
	for _, odd := range []int{9, 4096, mismatchCount} {
		wantMismatchOnAHost(t, fmt.Sprintf("(%d x int32", odd), func(m *member, data shoal.Buffer) error {
			if data = data.Sub(0, odd); m.Rank() != oddRank {
				data = data.Sub(0, 8)
			}
			return m.AllReduce(background, data, data, shoal.Sum)
		})
	}
}

func wantMismatchOnAHost(t *testing.T, words string, calls func(m *member, data shoal.Buffer) error) {
	t.Helper()
	for _, err := range newWorld(t, onHost, multicastRanks).try(func(m *member) error {
		return calls(m, shoal.Slice(make([]int32, mismatchCount)))
	}) {
		if !errors.Is(err, shoal.ErrMismatch) || !strings.Contains(err.Error(), words) {
			t.Errorf("want a mismatch that names %s...), got %v", words, err)
		}
	}
}

func TestMulticastsAllocateNothing(t *testing.T) {
	w := newWorld(t, onHost, multicastRanks)
	data := make([]shoal.Buffer, multicastRanks)
	for rank := range data {
		data[rank] = shoal.Slice(make([]int32, 4096))
	}
	const calls = 200
	allocations := testing.AllocsPerRun(1, func() {
		w.each(t, func(m *member) (err error) {
			for i := 0; i < calls && err == nil; i++ {
				part := data[m.Rank()].Sub(0, 8<<(i%2*9))
				err = m.AllReduce(background, part, part, shoal.Sum)
			}
			return err
		})
	})
	if allocations >= calls { // starting the ranks' goroutines takes a few
		t.Errorf("%d calls on each rank made %v allocations", calls, allocations)
	}
}
