package test

import (
	"errors"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

func TestHandleOutlivesItsCommunicator(t *testing.T) {
	m := newWorld(t, onHost, 2).ranks[0]
	var handle shoal.Handle
	b := m.take(4 << 20)
	must(t, errors.Join(m.AllReduce(background, b, b, shoal.Sum, shoal.Async(&handle)), m.Close()))
	if err := handle.Wait(background); !errors.Is(err, shoal.ErrClosed) {
		t.Errorf("got %v, want ErrClosed", err)
	}
}

func TestAbortEndsAClose(t *testing.T) {
	m := newWorld(t, onGPU, 2).ranks[0]
	must(t, m.Recv(background, m.take(8), 1, shoal.OnStream(m.stream)))
	time.AfterFunc(100*time.Millisecond, m.Abort)
	start := time.Now()
	must(t, m.Close())
	if took := time.Since(start); took > 20*time.Second {
		t.Errorf("Close took %v", took)
	}
}

// One rank replays what it captured before any window existed, while its peer calls with library buffers.
func TestGraphMeetsCallsWithNewerWindows(t *testing.T) {
	tr := trial{Collective: plan.AllReduce, Type: shoal.Int32, Count: 9000, Algorithm: shoal.DDATree, Protocol: shoal.Simple}
	newWorld(t, onGPU, 2).each(t, func(m *member) error {
		r := newReplayable(m, []trial{tr})
		graph, err := m.device.Capture(m.stream, func() error { return r.queue(m) })
		window, allocErr := m.Alloc(background, shoal.Uint8, 1<<20)
		if err := errors.Join(err, allocErr); err != nil {
			return err
		}
		if m.Rank() == 0 {
			err = r.check(m, tr.Seed, func() error { return m.device.Replay(graph, m.stream) })
		} else {
			ordinary := m.memory
			m.memory, m.used = window, 0
			err = m.play(tr)
			m.memory = ordinary
		}
		return errors.Join(err, m.Barrier(background), m.device.DestroyGraph(graph))
	})
}

func TestAsyncDuringCaptureChangesNothing(t *testing.T) {
	m := newWorld(t, onGPU, 1).ranks[0]
	dst, src := m.place(shoal.Int64, bytesOf(1)), m.place(shoal.Int64, bytesOf(2))
	graph, err := m.device.Capture(m.stream, func() error {
		wantText(t, m.AllReduce(background, dst, src, shoal.Sum, shoal.OnStream(m.stream), shoal.Async(new(shoal.Handle))), "being captured")
		return m.Barrier(background, shoal.OnStream(m.stream))
	})
	must(t, err)
	must(t, errors.Join(m.device.Replay(graph, m.stream), m.Wait(background, m.stream), sameBytes(m.read(dst), bytesOf(1)), m.device.DestroyGraph(graph)))
}

// crossCommunicators receives on one communicator and sends on another, in one group on one stream.
// Neighbours do so the other way round, and the message is more than the links buffer.
func crossCommunicators(m *member) error {
	const length = 2 << 20
	twin, err := m.Split(background, 0, 0)
	if err != nil {
		return err
	}
	if m.used = 0; m.Rank() < 2 {
		comms, peer := []*shoal.Comm{m.Comm, twin}, 1-m.Rank()
		inbox, outbox := m.take(length), m.place(shoal.Uint8, letter(m.Rank(), peer, 0, length))
		var group shoal.Group
		err = errors.Join(comms[m.Rank()].Recv(background, inbox, peer, shoal.InGroup(&group), shoal.OnStream(m.stream)),
			comms[peer].Send(background, outbox, peer, shoal.InGroup(&group), shoal.OnStream(m.stream)),
			group.Run(background), m.Wait(background, m.stream), sameBytes(m.read(inbox), letter(peer, m.Rank(), 0, length)))
	}
	return errors.Join(err, m.Barrier(background), twin.Close())
}

func TestGroupSpansCommunicatorsOnOneStream(t *testing.T) {
	must(t, installGPU())
	if realGPU() {
		t.Skip("ranks that share a real context must keep to one stream each; TestRanksAsProcesses covers this")
	}
	newWorld(t, onGPU, 2).each(t, crossCommunicators)
}
