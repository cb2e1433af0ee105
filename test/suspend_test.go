package test

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
	"github.com/shoal/shoal/internal/plan"
)

// replayAcrossSuspension suspends with a replay still queued, and takes memory meanwhile so that the queues move.
func replayAcrossSuspension(m *member) error {
	m.used = 0
	calls := newReplayable(m, []trial{
		{Collective: plan.AllReduce, Type: shoal.Int32, Count: 40_001, Algorithm: shoal.DDATree, Protocol: shoal.Simple},
		{Collective: plan.AllReduce, Type: shoal.Int32, Count: 5000, Algorithm: shoal.Ring, Protocol: shoal.LL},
		{Collective: plan.ReduceScatter, Type: shoal.Int32, Count: 3001, Algorithm: shoal.PAT},
		{Collective: plan.AllReduce, Type: shoal.Int32, Count: 3},
	})
	graph, err := m.device.Capture(m.stream, func() error { return calls.queue(m) })
	if err := errors.Join(err, m.Barrier(background)); err != nil {
		return err
	}
	replay := func() error { return m.device.Replay(graph, m.stream) }
	for round := range uint64(2) {
		err := calls.check(m, 100*round, func() error { return errors.Join(replay(), m.Suspend(background)) })
		if err != nil {
			return err
		}
		suspended := m.Stats().ScratchBytes
		if err := calls.queue(m); !errors.Is(err, shoal.ErrInvalid) || !strings.Contains(err.Error(), "suspended") {
			return errors.Join(errors.New("a call while suspended was not refused"), err)
		}
		other, err := m.device.Alloc(1 << 20)
		if err := errors.Join(err, m.Barrier(background), m.device.Free(other), m.Barrier(background), m.Resume(background)); err != nil {
			return err
		}
		if resumed := m.Stats().ScratchBytes; resumed <= suspended {
			return fmt.Errorf("the rank held %d bytes while suspended, and %d after", suspended, resumed)
		}
		if err := calls.check(m, 100*round+50, replay); err != nil {
			return err
		}
	}
	return errors.Join(exchangeLetters(m), m.Suspend(background), m.Resume(background), exchangeLetters(m),
		m.Barrier(background), m.device.DestroyGraph(graph), m.Barrier(background))
}

func TestGraphsReplayAfterSuspendAndResume(t *testing.T) {
	newWorld(t, onGPU, 3).each(t, replayAcrossSuspension)
}

func TestSuspendFreesTheQueuesOfEveryTransport(t *testing.T) {
	for name, machine := range map[string]gpuMachine{"NVLink": nvLinkMachine, "no P2P": consumerCards} {
		t.Run(name, func(t *testing.T) {
			w, _ := machine.open(t, 4, defaultMemory)
			fresh := w.ranks[0].Stats().ScratchBytes
			w.each(t, replayAcrossSuspension)
			used := w.ranks[0].Stats().ScratchBytes
			w.each(t, func(m *member) error { return m.Suspend(background) })
			if left := w.ranks[0].Stats().ScratchBytes; left != fresh || used < fresh+4<<20 {
				t.Errorf("a rank held %d bytes at first, %d in use and %d while suspended", fresh, used, left)
			}
		})
	}
}

func TestSuspendFreesTheQueuesAcrossTheNetwork(t *testing.T) {
	suspend := func(t *testing.T, w *world) {
		w.each(t, replayAcrossSuspension)
		used := w.ranks[0].Stats().ScratchBytes
		w.each(t, func(m *member) error { return m.Suspend(background) })
		// The tables of kernels stay, and so do the host engine's links.
		if left := w.ranks[0].Stats().ScratchBytes; left > 4<<20 || used < left+8<<20 {
			t.Errorf("a rank held %d bytes in use and %d while suspended", used, left)
		}
	}
	t.Run("tcp", func(t *testing.T) {
		useOnlyTheNetwork(t)
		suspend(t, newWorld(t, onGPU, 2))
	})
	t.Run("GPUDirect", func(t *testing.T) {
		w, p := gpusWithAdapters(t, 12, 2, driver.GPUDirect{DmaBuf: true, NeedsFlush: true}, "MEMORY_KINDS=5", "LATE_WRITES=1")
		suspend(t, w)
		if must(t, w.close()); p.Count("received_on_device") == 0 {
			t.Error("no queue lay on a GPU")
		}
	})
}

func useOnlyTheNetwork(t *testing.T) {
	t.Setenv("NCCL_SHM_DISABLE", "1")
	t.Setenv("NCCL_P2P_DISABLE", "1")
	t.Setenv("SHOAL_SOCKET_IFNAME", "=lo")
}

// Each rank sends to every other, so some of its queues lie on the GPU beside another rail's adapter.
func TestSuspendFreesTheQueuesOnOtherRails(t *testing.T) {
	t.Setenv("NCCL_NET_PLUGIN", plugintest.Build(t, 12, "ADAPTERS=2", "MEMORY_KINDS=5").Path)
	t.Setenv("NCCL_NET_GDR_LEVEL", "SYS")
	exerciseCluster(t, "suspend", 2, 2)
}

func init() {
	exercises["suspend"] = func(m *member) error {
		var held [2]int
		for i := range held {
			var group shoal.Group
			m.used = 0
			check, err := postAll(m, &group, []int{1000})
			if err := errors.Join(err, group.Run(background), check(), m.Barrier(background), m.Suspend(background)); err != nil {
				return err
			}
			held[i] = m.Stats().ScratchBytes
			if err := errors.Join(m.Barrier(background), m.Resume(background)); err != nil {
				return err
			}
		}
		if used := m.Stats().ScratchBytes; held[0] != held[1] || used < held[0]+6<<20 {
			return fmt.Errorf("the rank held %v bytes while suspended, and %d in use", held, used)
		}
		return nil
	}
}

func TestResumeOnAFullGPUCanBeTriedAgain(t *testing.T) {
	t.Run("NVLink", resumeOnAFullGPU)
	t.Run("GPUDirect", func(t *testing.T) {
		usePlugin(t, 12, "MEMORY_KINDS=5")
		t.Setenv("NCCL_NET_GDR_LEVEL", "SYS")
		resumeOnAFullGPU(t)
	})
}

func resumeOnAFullGPU(t *testing.T) {
	var full atomic.Bool
	machine := nvLinkMachine
	machine.direct = driver.GPUDirect{DmaBuf: true}
	machine.before = func(ordinal int) error {
		if ordinal == 1 && full.Load() {
			return errors.New("out of memory")
		}
		return nil
	}
	w, _ := machine.open(t, 3, defaultMemory)
	w.each(t, func(m *member) error { return errors.Join(exchangeLetters(m), m.Suspend(background)) })
	suspended := w.ranks[0].Stats().ScratchBytes
	full.Store(true)
	for rank, err := range w.try(func(m *member) error { return m.Resume(background) }) {
		if err == nil || !strings.Contains(err.Error(), "out of memory") || !strings.Contains(err.Error(), "rank 1") {
			t.Errorf("rank %d: %v", rank, err)
		}
	}
	if held := w.ranks[0].Stats().ScratchBytes; held != suspended {
		t.Errorf("a rank holds %d bytes after a failed Resume, and %d before", held, suspended)
	}
	full.Store(false)
	w.each(t, func(m *member) error { return errors.Join(m.Resume(background), exchangeLetters(m)) })
}

func TestSuspendAndResumeOutOfOrderChangeNothing(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		newWorld(t, e, 2).each(t, func(m *member) error {
			early, first, second := m.Resume(background), m.Suspend(background), m.Suspend(background)
			if !errors.Is(early, shoal.ErrInvalid) || !errors.Is(second, shoal.ErrInvalid) {
				return errors.Join(errors.New("want two refusals"), early, second)
			}
			return errors.Join(first, m.Resume(background), exchangeLetters(m))
		})
	})
}

// A short send ends as soon as its data lies in the receiver's queue.
func TestSuspendKeepsAMessageThatIsNotYetReceived(t *testing.T) {
	t.Run("memory", suspendBeforeAReceive)
	t.Run("network", func(t *testing.T) {
		useOnlyTheNetwork(t)
		suspendBeforeAReceive(t)
	})
}

func suspendBeforeAReceive(t *testing.T) {
	w, data := newWorld(t, onGPU, 3), letter(2, 1, 0, 1000)
	sender, receiver := w.ranks[2], w.ranks[1]
	must(t, sender.Send(background, sender.place(shoal.Uint8, data), 1))
	for _, err := range w.try(func(m *member) error { return errors.Join(m.Suspend(background), m.Resume(background)) }) {
		wantInvalid(t, err, "rank 1 has yet to receive what rank 2 has sent")
	}
	dst := receiver.take(len(data))
	must(t, errors.Join(receiver.Recv(background, dst, 2), sameBytes(receiver.read(dst), data)))
	w.each(t, func(m *member) error {
		return errors.Join(m.Suspend(background), m.Resume(background), exchangeLetters(m))
	})
}

func TestSuspendRefusesCallsOnWindowsUntilResume(t *testing.T) {
	eachWay(t, func(t *testing.T, e engine) {
		if e != onGPU {
			t.Skip("calls on host memory are not affected")
		}
		w, data := newWorld(t, e, 2), letter(1, 0, 0, 64)
		windows, guarded := w.openUneven(t, len(data))
		target, src := w.ranks[0], w.ranks[1].place(shoal.Uint8, data)
		must(t, windows[1].PutSignal(background, src, 0, 0, shoal.Signal{}))
		w.each(t, func(m *member) error { return m.Suspend(background) })
		wantInvalid(t, windows[1].Put(background, src, 0, 0), "suspended")
		wantInvalid(t, target.WaitSignal(background, oneSignalFrom(1)), "suspended")
		w.each(t, func(m *member) error { return m.Resume(background) })
		must(t, errors.Join(target.WaitSignal(background, oneSignalFrom(1)), sameBytes(target.read(guarded[0])[:len(data)], data)))
	})
}
