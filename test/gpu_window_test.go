package test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

// putBytes is the length of each sender's own range of a window, in which the longest puts take the copy engines if they are unaligned.
const putBytes = 300_000

// scriptedPut has no data if its length is negative, and no signal if its count is zero.
type scriptedPut struct {
	peer, from, to, length, count int
	signal                        shoal.Signal
	endsGroup                     bool
}

// putScript is what every rank does in one round. Puts overlap, so their order shows.
func putScript(seed uint64, size int) (script [][]scriptedPut) {
	rng := rand.New(rand.NewPCG(seed, 21))
	for range size {
		var puts []scriptedPut
		calls := []int{0, 3, 12, 150}[rng.IntN(4)]
		for range calls {
			p := scriptedPut{peer: rng.IntN(size), length: rng.IntN(1<<rng.IntN(12)) - 1, count: rng.IntN(2), endsGroup: rng.IntN(calls) < 2}
			if rng.IntN(calls) < 2 {
				p.length = []int{putBytes - 20_000, rng.IntN(70_000)}[rng.IntN(2)]
			}
			alignment := []int{1, 4, 16, 16}[rng.IntN(4)]
			p.from, p.to = rng.IntN(20_000)/alignment*alignment, rng.IntN(20_000)/alignment*alignment
			p.signal = shoal.Signal{Context: rng.IntN(2) * (shoal.MaxContexts - 1), Index: rng.IntN(shoal.MaxSignals)}
			puts = append(puts, p)
		}
		for peer := range size {
			puts = append(puts, scriptedPut{peer: peer, length: -1, count: 1})
		}
		script = append(script, puts)
	}
	return script
}

// queuePuts waits in the last group, or after it.
func queuePuts(m *member, w *shoal.Window, src shoal.Buffer, script [][]scriptedPut, waitsInGroup bool) (err error) {
	var group shoal.Group
	options := []shoal.Option{shoal.OnStream(m.stream), shoal.InGroup(&group)}
	for _, p := range script[m.Rank()] {
		switch at := m.Rank()*putBytes + p.to; {
		case p.length >= 0 && p.count > 0:
			err = errors.Join(err, w.PutSignal(background, src.Sub(p.from, p.from+p.length), p.peer, at, p.signal, options...))
		case p.length >= 0:
			err = errors.Join(err, w.Put(background, src.Sub(p.from, p.from+p.length), p.peer, at, options...))
		case p.count > 0:
			err = errors.Join(err, m.Signal(background, p.peer, p.signal, options...))
		}
		if p.endsGroup {
			err = errors.Join(err, group.Run(background))
		}
	}
	var expected []shoal.Expected
	for sender, puts := range script {
		for _, p := range puts {
			if p.peer == m.Rank() {
				expected = append(expected, shoal.Expected{Peer: sender, Count: p.count, Signal: p.signal})
			}
		}
	}
	if waitsInGroup {
		return errors.Join(err, m.WaitSignal(background, expected, options...), group.Run(background))
	}
	return errors.Join(err, group.Run(background), m.WaitSignal(background, expected, options[0]))
}

// checkPutsBetweenGPUs runs each script once by itself and twice as a graph, with new data every time.
func checkPutsBetweenGPUs(m *member, seed uint64, scripts int) error {
	m.used = 0
	want := make([]byte, m.Size()*putBytes)
	src, memory := m.take(putBytes), m.place(shoal.Uint8, want)
	w, err := m.OpenWindow(background, memory)
	if err != nil {
		return err
	}
	for peer := range m.Size() {
		if _, mapped := w.Peer(peer); !mapped {
			return fmt.Errorf("the window of rank %d is not mapped", peer)
		}
	}
	for i := 0; i < scripts && err == nil; i++ {
		script := putScript(seed+uint64(i), m.Size())
		queue := func() error { return queuePuts(m, w, src, script, i%2 == 0) }
		graph, captureErr := m.device.Capture(m.stream, queue)
		replay := func() error { return m.device.Replay(graph, m.stream) }
		err = captureErr
		for round, run := range []func() error{replay, queue, replay} {
			for sender, puts := range script {
				data := letter(sender, i, round, putBytes)
				if sender == m.Rank() {
					m.write(src, data)
				}
				for _, p := range puts {
					if p.peer == m.Rank() && p.length > 0 {
						copy(want[sender*putBytes+p.to:], data[p.from:][:p.length])
					}
				}
			}
			// The copy after the wait shows what had arrived by then.
			snapshot := m.memory.Sub(m.used, m.used+len(want))
			err = errors.Join(err, m.Barrier(background), run(), m.Wait(background, m.stream),
				m.device.Copy(snapshot.Pointer(), memory.Pointer(), len(want), m.stream), m.Barrier(background), sameBytes(m.read(snapshot), want))
		}
		err = errors.Join(err, m.Barrier(background), m.device.DestroyGraph(graph))
	}
	return errors.Join(err, w.Close(background))
}

func TestGPUWindowPuts(t *testing.T) {
	check := func(m *member) error { return checkPutsBetweenGPUs(m, scheduleSeed, 3) }
	t.Run("one GPU", func(t *testing.T) { newWorld(t, onGPU, 3).each(t, check) })
	for name, machine := range map[string]gpuMachine{"NVLink": nvLinkMachine, "xGMI": mi300xMachine, "PCIe": twoSockets} {
		t.Run(name, func(t *testing.T) {
			w, _ := machine.open(t, 3, defaultMemory)
			w.each(t, check)
		})
	}
	t.Run("stream waits", func(t *testing.T) {
		t.Setenv("SHOAL_STREAM_WAITS", "1")
		w, _ := nvLinkMachine.open(t, 3, defaultMemory)
		w.each(t, check)
	})
}

// openWindows gives each rank a window over the next bytes of its memory.
func (w *world) openWindows(t *testing.T, bytes int) (windows []*shoal.Window, parts []shoal.Buffer) {
	windows, parts = make([]*shoal.Window, len(w.ranks)), make([]shoal.Buffer, len(w.ranks))
	w.each(t, func(m *member) (err error) {
		parts[m.Rank()] = m.place(shoal.Uint8, make([]byte, bytes))
		windows[m.Rank()], err = m.OpenWindow(background, parts[m.Rank()])
		return err
	})
	return windows, parts
}

func TestGPUWindowLongPutsTakeTheCopyEngines(t *testing.T) {
	w, gpus := nvLinkMachine.open(t, 2, 32<<20)
	windows, parts := w.openWindows(t, 8<<20)
	sender, receiver := w.ranks[0], w.ranks[1]
	for length, byKernel := range map[int]bool{100_000: true, 8 << 20: false} {
		data := letter(0, 1, 0, length)
		src, before := sender.place(shoal.Uint8, data), gpus.Traffic(0, 1).Stored
		must(t, errors.Join(windows[0].PutSignal(background, src, 1, 0, shoal.Signal{}),
			receiver.WaitSignal(background, []shoal.Expected{{Count: 1}}), sameBytes(receiver.read(parts[1].Sub(0, length)), data)))
		if stored := gpus.Traffic(0, 1).Stored - before; stored >= length != byKernel {
			t.Errorf("kernels stored %d bytes of a put of %d", stored, length)
		}
	}
}

func TestGPUWindowWaitHoldsOneBlockAndNoPut(t *testing.T) {
	w, gpus := nvLinkMachine.open(t, 2, defaultMemory)
	windows, parts := w.openWindows(t, 4096)
	w.each(t, func(m *member) error {
		other, err := m.device.NewStream(true)
		gpus.TakeWidestLaunch(m.Rank())
		err = errors.Join(err, m.WaitSignal(background, []shoal.Expected{{Peer: 1 - m.Rank(), Count: 1}}, shoal.OnStream(other)))
		if blocks := gpus.TakeWidestLaunch(m.Rank()); blocks != 1 {
			return fmt.Errorf("the wait has %d blocks", blocks)
		}
		src := m.place(shoal.Uint8, letter(m.Rank(), 0, 0, 4096))
		return errors.Join(err, windows[m.Rank()].PutSignal(background, src, 1-m.Rank(), 0, shoal.Signal{}, shoal.OnStream(m.stream)),
			m.Wait(background, other), sameBytes(m.read(parts[m.Rank()]), letter(1-m.Rank(), 0, 0, 4096)), m.device.DestroyStream(other))
	})
}

func wantCulprits(t *testing.T, err, kind error, ranks ...int) {
	t.Helper()
	var blamed []int
	if failure, ok := errors.AsType[*shoal.Error](err); ok {
		for _, culprit := range failure.Culprits {
			blamed = append(blamed, culprit.Rank)
		}
	}
	if !errors.Is(err, kind) || !slices.Equal(blamed, ranks) {
		t.Errorf("want %q for ranks %v, got %v", kind, ranks, err)
	}
}

func TestGPUWindowWaitNamesItsPeer(t *testing.T) {
	for _, streamWaits := range []string{"0", "1"} {
		for kind, leave := range map[error]func(m *member){
			shoal.ErrAborted:  func(m *member) { m.Abort() },
			shoal.ErrRankLost: func(m *member) { _ = m.Close() },
		} {
			t.Run(fmt.Sprint(kind, ", stream waits ", streamWaits), func(t *testing.T) {
				t.Setenv("SHOAL_STREAM_WAITS", streamWaits)
				w, _ := nvLinkMachine.open(t, 3, defaultMemory)
				w.openWindows(t, 16)
				m := w.ranks[0]
				must(t, errors.Join(w.ranks[1].Signal(background, 0, shoal.Signal{}),
					m.WaitSignal(background, []shoal.Expected{{Peer: 1, Count: 1}, {Peer: 2, Count: 2}}, shoal.OnStream(m.stream))))
				leave(w.ranks[2])
				must(t, m.device.Synchronize(m.stream))
				wantCulprits(t, m.Err(), kind, 2)
			})
		}
	}
}

// NCCL's front end lets a rank close its part of a window alone.
func TestGPUWindowDropsPutsAfterItsRelease(t *testing.T) {
	w, _ := nvLinkMachine.open(t, 2, defaultMemory)
	windows, parts := w.openWindows(t, 64)
	sender, receiver := w.ranks[0], w.ranks[1]
	released := coreOf(windows[1])
	must(t, errors.Join(windows[0].Put(background, sender.place(shoal.Uint8, letter(0, 1, 0, 64)), 1, 0, shoal.OnStream(sender.stream)),
		sender.Wait(background, sender.stream), released.Release(background),
		windows[0].PutSignal(background, sender.place(shoal.Uint8, letter(0, 1, 1, 64)), 1, 0, shoal.Signal{}),
		receiver.WaitSignal(background, []shoal.Expected{{Count: 1}}), sameBytes(receiver.read(parts[1]), letter(0, 1, 0, 64))))
}

func TestGPUWindowCallsAllocateNothing(t *testing.T) {
	if raceDetector {
		t.Skip("the race detector empties pools")
	}
	t.Setenv("SHOAL_ZERO_CTA", "1")
	w, _ := nvLinkMachine.open(t, 2, defaultMemory)
	windows, parts := w.openWindows(t, 64)
	w.each(t, func(m *member) error {
		const runs = 50
		src, expected := m.take(32), []shoal.Expected{{Peer: 1 - m.Rank(), Count: 1}}
		step := func() {
			must(t, windows[m.Rank()].PutSignal(background, src, 1-m.Rank(), 0, shoal.Signal{}, shoal.OnStream(m.stream)))
			must(t, m.WaitSignal(background, expected, shoal.OnStream(m.stream)))
			must(t, m.AllGather(background, parts[m.Rank()], src))
		}
		if m.Rank() == 1 {
			for range runs + 1 { // AllocsPerRun warms up once, and counts both ranks
				step()
			}
		} else if allocations := testing.AllocsPerRun(runs, step); allocations > 0 {
			return fmt.Errorf("%v allocations a step", allocations)
		}
		return nil
	})
}

func TestGPUWindowPutsKeepTheirOrderAcrossStreams(t *testing.T) {
	w, _ := nvLinkMachine.open(t, 3, defaultMemory)
	w.each(t, checkOrderAcrossStreams)
}

// putAcrossStreams holds a put up behind a wait. One on another stream must not overtake it.
func putAcrossStreams(m *member, w *shoal.Window, release func() error) error {
	other, err := m.device.NewStream(true)
	first, second := m.place(shoal.Uint8, letter(0, 1, 0, 4096)), m.place(shoal.Uint8, letter(0, 1, 1, 4096))
	err = errors.Join(err, w.Put(background, first, 1, 0),
		m.WaitSignal(background, []shoal.Expected{{Peer: 1, Count: 1}}, shoal.OnStream(m.stream)),
		w.Put(background, first, 1, 0, shoal.OnStream(m.stream)), w.Put(background, second, 1, 0, shoal.OnStream(other)))
	time.Sleep(50 * time.Millisecond)
	if partsOf(m.Comm).GPU.Settled() {
		err = errors.Join(err, errors.New("the engine takes its queued puts to have ended"))
	}
	return errors.Join(err, release(), m.Wait(background, other), m.Wait(background, m.stream), m.device.DestroyStream(other))
}

func checkOrderAcrossStreams(m *member) error {
	m.used = 0
	memory := m.take(4096)
	w, err := m.OpenWindow(background, memory)
	barrier := func() error { return m.Barrier(background) }
	switch {
	case err != nil:
		return err
	case m.Rank() == 0:
		return errors.Join(putAcrossStreams(m, w, barrier), w.Close(background))
	case m.Rank() == 1:
		return errors.Join(barrier(), m.Signal(background, 0, shoal.Signal{}), w.Close(background), sameBytes(m.read(memory), letter(0, 1, 1, 4096)))
	}
	return errors.Join(barrier(), w.Close(background))
}
