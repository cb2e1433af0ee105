package test

import (
	"errors"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/emulator"
)

// awaitOneBlock returns once rank 0's GPU has held exactly one block for a while.
func awaitOneBlock(t *testing.T, gpus *emulator.Emulator) {
	t.Helper()
	for start, steady := time.Now(), 0; steady < 20; time.Sleep(5 * time.Millisecond) {
		if steady++; gpus.ResidentBlocks(0) != 1 {
			steady = 0
		}
		if time.Since(start) > 20*time.Second {
			t.Fatalf("the waiting call holds %d blocks", gpus.ResidentBlocks(0))
		}
	}
}

func TestAWaitingSendOrReceiveHoldsOneBlock(t *testing.T) {
	w, gpus := nvLinkMachine.open(t, 2, 16<<20)
	early, late := w.ranks[0], w.ranks[1]
	data := letter(0, 1, 0, 3<<20+1)
	mine, theirs := early.place(shoal.Uint8, data), late.take(len(data))
	must(t, early.Send(background, mine, 1, shoal.OnStream(early.stream)))
	awaitOneBlock(t, gpus)
	must(t, errors.Join(late.Recv(background, theirs, 0), early.Wait(background, early.stream), sameBytes(late.read(theirs), data)))

	back := early.take(len(data))
	must(t, early.Recv(background, back, 1, shoal.OnStream(early.stream)))
	awaitOneBlock(t, gpus)
	must(t, errors.Join(late.Send(background, theirs, 0), early.Wait(background, early.stream), sameBytes(early.read(back), data)))
}

func TestAWaitingCollectiveHoldsOneBlock(t *testing.T) {
	w, gpus := nvLinkMachine.open(t, 2, 16<<20)
	early, late := w.ranks[0], w.ranks[1]
	sum := func(m *member, bytes int, options ...shoal.Option) error {
		b := m.memory.Sub(0, bytes).As(shoal.Int32)
		return m.AllReduce(background, b, b, shoal.Or, options...)
	}
	// The large call's long wait makes the small one expect another.
	for _, bytes := range []int{16 << 20, 1 << 20} {
		must(t, sum(early, bytes, shoal.OnStream(early.stream)))
		awaitOneBlock(t, gpus)
		for early.Stats().Waited == 0 {
			time.Sleep(10 * time.Millisecond)
		}
		must(t, errors.Join(sum(late, bytes), early.Wait(background, early.stream)))
	}
}
