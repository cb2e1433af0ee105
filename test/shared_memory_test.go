package test

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// Calls through multicast queues, spare slots and a link's own slots follow each other, with lengths on both sides of
// each slot's.
func TestHostCallsAroundEverySlotLength(t *testing.T) { callAroundEverySlotLength(t) }

func callAroundEverySlotLength(t *testing.T) {
	lengths := []int{0, 1, 32, 33, 2048, 2049, 16 << 10, 16<<10 + 1, 32 << 10, 32<<10 + 1, 64 << 10, 64<<10 + 1, 170_001}
	for _, size := range []int{2, 5} {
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
	for name, calls := range map[string]func(m *member, one, three shoal.Buffer) error{
		"broadcast(": func(m *member, one, three shoal.Buffer) error {
			return errors.Join(m.Broadcast(background, one, one, m.Rank()%2), m.ReduceScatter(background, one, three, shoal.Sum))
		},
		"scatter(": func(m *member, one, three shoal.Buffer) error {
			return errors.Join(m.Scatter(background, one, three, m.Rank()%2), m.AllReduce(background, one, one, shoal.Sum))
		},
	} {
		for _, err := range newWorld(t, onHost, 3).try(func(m *member) error {
			return calls(m, shoal.Slice(make([]int32, 1)), shoal.Slice(make([]int32, 3)))
		}) {
			if !errors.Is(err, shoal.ErrMismatch) || !strings.Contains(err.Error(), name) {
				t.Errorf("after %s) got %v", name, err)
			}
		}
	}
}
