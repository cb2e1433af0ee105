package shm

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
)

// multicastRanks returns the views of three ranks that have all reached a step.
func multicastRanks(t *testing.T, step uint64) (ranks [3]*Multicast) {
	geometry := NewOneHostGeometry(len(ranks), 1, 4<<20)
	segment, err := memory.MapPrivate(geometry.Bytes())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = memory.Unmap(segment) })
	for rank := range ranks {
		m := New(geometry, segment, rank).Multicast()
		m.step, m.credited, ranks[rank] = step, step, m
		m.Release()
	}
	return ranks
}

func TestAMulticastWaitsForItsSlowestReader(t *testing.T) {
	ranks := multicastRanks(t, 0)
	writer, slots := ranks[0], ranks[0].SlotsFor(100, false)
	for range plan.Depth {
		if got := writer.Laggard(slots); got != -1 {
			t.Fatalf("with free slots, the writer waits for rank %d", got)
		}
		writer.Post(7)
		writer.Next()
	}
	for _, slowest := range []int{1, 2} {
		if got := writer.Laggard(slots); got != slowest {
			t.Fatalf("the writer waits for rank %d, not %d", got, slowest)
		}
		ranks[slowest].Next()
		ranks[slowest].Release()
	}
	if got := writer.Laggard(slots); got != -1 {
		t.Errorf("the writer still waits for rank %d", got)
	}
}

// Ranks take turns of uneven length through steps of every kind, and their count of steps passes over its wrap.
func TestAMulticastNeverOverwritesWhatIsUnread(t *testing.T) {
	const steps, everyRank = 3000, -1
	rng := rand.New(rand.NewPCG(3, 4))
	var writers, lengths [steps]int
	for step := range steps {
		if writers[step] = rng.IntN(4) - 1; step > 0 && rng.IntN(30) > 0 {
			writers[step] = writers[step-1]
		}
		lengths[step] = []int{8, 100, 5000, 20000}[rng.IntN(1+step/100%4)]
	}
	content := func(step, writer int) []byte { return bytes.Repeat([]byte{byte(3*step + writer)}, lengths[step]) }

	ranks := multicastRanks(t, math.MaxUint64-steps/2)
	var reached [len(ranks)]int
	var posted [len(ranks)]bool
	takeStep := func(rank int) bool {
		m, step := ranks[rank], reached[rank]
		slots := m.SlotsFor(lengths[step], writers[step] != everyRank)
		writes := func(rank int) bool { return writers[step] == everyRank || writers[step] == rank }
		if writes(rank) && !posted[rank] {
			if m.Laggard(slots) >= 0 {
				return false
			}
			copy(view(m.Outgoing(slots), lengths[step]), content(step, rank))
			m.Post(uint64(step))
			posted[rank] = true
		}
		for writer := range ranks {
			if !writes(writer) {
				continue
			} else if !m.Arrived(writer) {
				return false
			}
			if signature, data := m.Open(writer, slots); signature != uint64(step) || !bytes.Equal(view(data, lengths[step]), content(step, writer)) {
				t.Fatalf("in step %d, rank %d did not get what rank %d posted", step, rank, writer)
			}
		}
		if writers[step] == everyRank {
			m.AllHavePosted()
		}
		m.Next()
		m.Release()
		reached[rank], posted[rank] = step+1, false
		return true
	}
	for turn := 0; reached != [...]int{steps, steps, steps}; turn++ {
		if turn > 100*steps {
			t.Fatalf("the ranks are stuck in steps %v", reached)
		}
		for rank, left := rng.IntN(len(ranks)), rng.IntN(2*maxBacklog); left > 0 && reached[rank] < steps && takeStep(rank); {
			left--
		}
	}
}

func TestAGeometryKeepsToItsBudget(t *testing.T) {
	for _, budget := range []int{5 << 20, 60 << 20} {
		for ranks := 2; ranks <= 256; ranks++ {
			if g := NewOneHostGeometry(ranks, 5, budget); g.RankBytes() > budget || g.multicast != (ranks > 2) {
				t.Errorf("%+v takes %d bytes of %d", g, g.RankBytes(), budget)
			}
		}
	}
}
