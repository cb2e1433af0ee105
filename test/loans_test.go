package test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// lendNothing keeps a test's all-reduces on the staged path.
func lendNothing(t *testing.T) { t.Setenv("SHOAL_MAX_LENT_BYTES", "0") }

func awaitLentBytes(m *member, want int) error {
	engine := partsOf(m.Comm).GPU
	for start := time.Now(); engine.LentBytes() != want; time.Sleep(time.Millisecond) {
		if time.Since(start) > processPatience/2 {
			return fmt.Errorf("%d bytes are lent, want %d", engine.LentBytes(), want)
		}
	}
	return nil
}

func fusedAllReduce(seed int) trial {
	return trial{
		Collective: plan.AllReduce, Algorithm: shoal.DDATree, Protocol: shoal.Simple, Type: shoal.Float32, Count: 9001,
		InPlace: uint64(seed), Seed: uint64(seed),
	}
}

// checkLoans frees and allocates more often than there are rows, also while peers are still mapping the memory.
func checkLoans(m *member) error {
	const bytes = 2 << 20
	ordinary := m.memory
	defer func() { m.memory = ordinary }()
	m.used = 0
	if err := errors.Join(m.play(fusedAllReduce(0)), awaitLentBytes(m, ordinary.Len())); err != nil {
		return err
	}
	for round := range 40 {
		address, err := m.device.Alloc(bytes)
		if err != nil {
			return err
		}
		m.memory = shoal.Device(address, shoal.Uint8, bytes)
		for i := range 3 {
			m.used = 256 * m.Rank()
			err = errors.Join(err, m.play(fusedAllReduce(3*round+i)))
			if i == 0 && round%4 == 3 {
				err = errors.Join(err, awaitLentBytes(m, ordinary.Len()+bytes))
			}
		}
		if err := errors.Join(err, m.device.Free(address)); err != nil {
			return err
		}
		if round%4 == 2 {
			// PyTorch frees its cache just before a capture, so peers unmap during theirs.
			graph, err := m.device.Capture(m.stream, func() error {
				defer time.Sleep(60 * time.Millisecond) // gives the peers' clerks time for a turn
				return errors.Join(m.Barrier(background, shoal.OnStream(m.stream)), awaitLentBytes(m, ordinary.Len()))
			})
			if err != nil {
				return err
			}
			if err := m.device.DestroyGraph(graph); err != nil {
				return err
			}
		}
	}
	return nil
}

// twoDevices has a device for each rank, since freeing memory waits for a whole device.
func twoDevices(t *testing.T) *world {
	if must(t, installGPU()); realGPU() {
		t.Skip("needs two devices; on one, TestRanksAsProcesses checks the same under MPS")
	}
	comms, err := shoal.Local(background, 2, shoal.OnGPU(0, 1))
	must(t, err)
	w := &world{engine: onGPU}
	t.Cleanup(func() { must(t, w.close()) })
	for ordinal, comm := range comms {
		m, err := newMember(comm, onGPU, ordinal, defaultMemory)
		must(t, err)
		w.ranks = append(w.ranks, m)
	}
	return w
}

func TestLoansFollowFreeAndReuse(t *testing.T) { twoDevices(t).each(t, checkLoans) }

// Each collective with a direct form runs on lent memory, with enough data that its blocks draw their shares. An
// all-to-all in place on any rank falls back.
func TestDirectCollectives(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	for _, size := range []int{2, 3, 4, 8} {
		w := newWorld(t, onGPU, size)
		w.each(t, func(m *member) error { return errors.Join(m.play(fusedAllReduce(0)), awaitLentBytes(m, defaultMemory)) })
		for i, c := range []plan.Collective{plan.AllGather, plan.ReduceScatter, plan.AllToAll, plan.Broadcast, plan.AllReduce} {
			for variant := range uint64(4) {
				inParts, outParts := c.Parts(size)
				tr := trial{
					Collective: c, Protocol: shoal.Simple, Algorithm: shoal.DDAFlat, Type: shoal.BFloat16, Seed: variant,
					Count: 150_000/max(inParts, outParts)&^7 + int(variant/3), InPlace: []uint64{0, ^uint64(0), 2, 0}[variant],
				}
				if c == plan.Broadcast {
					tr.Algorithm, tr.Root = shoal.DDATree, (i+int(variant))%size
				}
				if c == plan.AllReduce {
					tr.Algorithm, tr.Type = shoal.DDATree, []shoal.Type{shoal.BFloat16, shoal.Float32}[variant%2]
				}
				if c.Reduces() {
					tr.Op = []shoal.Op{shoal.Sum, shoal.Avg, shoal.Max, shoal.Sum}[variant]
				}
				w.run(t, tr).checkTraffic(t)
			}
		}
		must(t, w.close())
	}
}

func TestARankThatLendsNothingStillBorrows(t *testing.T) {
	twoDevices(t).each(t, func(m *member) error {
		allocated, err := m.Alloc(background, shoal.Uint8, 1<<20)
		if m.Rank() == 1 {
			return errors.Join(err, m.play(fusedAllReduce(0)), awaitLentBytes(m, defaultMemory), m.play(fusedAllReduce(2)), m.play(fusedAllReduce(4)))
		}
		ordinary := m.memory
		defer func() { m.memory = ordinary }()
		m.memory = allocated
		return errors.Join(err, m.play(fusedAllReduce(0)), m.play(fusedAllReduce(2)), m.play(fusedAllReduce(4)))
	})
}

func TestLoansKeepToTheirLimit(t *testing.T) {
	t.Setenv("SHOAL_MAX_LENT_BYTES", "7M")
	twoDevices(t).each(t, func(m *member) error {
		large := m.memory
		small, err := m.device.Alloc(1 << 20)
		err = errors.Join(err, m.play(fusedAllReduce(1)))
		m.memory, m.used = shoal.Device(small, shoal.Uint8, 1<<20), 0
		err = errors.Join(err, m.play(fusedAllReduce(2)), awaitLentBytes(m, 1<<20), m.device.Free(small))
		m.memory = large
		return err
	})
}

// A rank whose call has failed may reuse its buffers, whatever a late peer's kernel does.
func TestLatePeerLeavesAFailedCallsBuffersAlone(t *testing.T) {
	w := twoDevices(t)
	w.each(t, func(m *member) error {
		return errors.Join(m.play(fusedAllReduce(0)), awaitLentBytes(m, defaultMemory), m.play(fusedAllReduce(1)))
	})
	early, late := w.ranks[0], w.ranks[1]
	queue := func(m *member, b shoal.Buffer) error {
		return m.AllReduce(background, b, b, shoal.Sum, shoal.OnStream(m.stream), shoal.WithAlgorithm(shoal.DDATree), shoal.WithProtocol(shoal.Simple))
	}
	data := letter(0, 1, 0, 40_000)
	mine, theirs := early.place(shoal.Int32, data), late.place(shoal.Int32, data)
	graph, err := late.device.Capture(late.stream, func() error { return queue(late, theirs) })
	must(t, errors.Join(err, queue(early, mine)))
	early.Abort()
	must(t, early.device.Synchronize(early.stream))
	must(t, errors.Join(late.device.Replay(graph, late.stream), late.device.Synchronize(late.stream), late.device.DestroyGraph(graph)))
	must(t, sameBytes(early.read(mine), data))
}
