package test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// swapWithAll is an all-to-all of sends, whose buffers start so many bytes past an aligned address. Ranks 0 and 1
// exchange messages of more lengths too, with which those two use another kernel than the rest.
func (m *member) swapWithAll(length, skew int, more ...int) (err error) {
	m.used = 0
	var group shoal.Group
	var checks []func() error
	post := func(peer, length int) {
		out, in := m.take(length+skew).Sub(skew, length+skew), m.place(shoal.Uint8, make([]byte, length+32))
		m.write(out, letter(m.Rank(), peer, skew, length))
		at := (skew + peer) % 16
		err = errors.Join(err, m.Send(background, out, peer, shoal.InGroup(&group)), m.Recv(background, in.Sub(at, at+length), peer, shoal.InGroup(&group)))
		want := slices.Concat(make([]byte, at), letter(peer, m.Rank(), skew, length), make([]byte, 32-at))
		checks = append(checks, func() error { return sameBytes(m.read(in), want) })
	}
	for peer := range m.Size() {
		post(peer, length)
	}
	for i := 0; i < len(more) && m.Rank() < 2; i++ {
		post(1-m.Rank(), more[i])
	}
	err = errors.Join(err, group.Run(background))
	for _, check := range checks {
		err = errors.Join(err, check())
	}
	if err != nil {
		return fmt.Errorf("%d bytes, %d past alignment: %w", length, skew, err)
	}
	return nil
}

// Short sends have a kernel of their own, whose messages the other kernel must take too.
func TestShortSendsAtAnyAddress(t *testing.T) {
	newWorld(t, onGPU, 3).each(t, func(m *member) (err error) {
		for i, length := range []int{0, 1, 7, 8, 9, 15, 16, 23, 255, 256, 4095, 4104, 20_001, 12_288, 3, 61_440, 61_441} {
			err = errors.Join(err, m.swapWithAll(length, i%9), m.swapWithAll(length, (i+4)%8, 70_000))
		}
		return err
	})
}

// Flags double the traffic, which shows that a call had them.
func TestShortSendsAndGroupsAreFlagged(t *testing.T) {
	const size, bytes = 2, 4 << 10
	w, gpus := nvLinkMachine.open(t, size, 1<<20)
	wantTimes := func(times int, run func(m *member) error) {
		t.Helper()
		before := gpus.Traffic(0, 1).Stored
		w.each(t, run)
		if got := (gpus.Traffic(0, 1).Stored - before) / bytes; got != times {
			t.Errorf("a peer got %d times the length, want %d", got, times)
		}
	}
	gpus.TakeWidestLaunch(0)
	wantTimes(2, func(m *member) error { return m.swapWithAll(bytes, 0) })
	if got := gpus.TakeWidestLaunch(0); got != 2*size-1 {
		t.Errorf("the launch had %d blocks, want one for each send and receive, and one for the rank's own part", got)
	}
	for protocol, times := range map[shoal.Protocol]int{shoal.LL: 4, shoal.Simple: 2} {
		one := trial{Collective: plan.AllReduce, Algorithm: shoal.DDAFlat, Protocol: protocol, Type: shoal.Int32, Count: bytes / 4}.write(size)
		wantTimes(times, func(m *member) error { return playFused(m, []*script{one, one}, false) })
	}
}

// Sends that were queued behind an aborted receive still run, in any block, and would take each other's places.
func TestALatePeerGetsNoSendAfterAnAbortedReceive(t *testing.T) {
	for name, length := range map[string]int{"short": 8, "long": 70_000} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, onGPU, 2)
			w.each(t, func(m *member) error { return m.swapWithAll(8, 0) }) // connects both directions
			early, late := w.ranks[0], w.ranks[1]
			got := zeros(late, shoal.Uint8, 8)
			graph, err := late.device.Capture(late.stream, func() error { return late.Recv(background, got, 0, shoal.OnStream(late.stream)) })
			must(t, err)

			var group shoal.Group
			unused, onStream := zeros(early, shoal.Uint8, length), shoal.OnStream(early.stream)
			first, second := early.place(shoal.Uint8, []byte("earliest")), early.place(shoal.Uint8, []byte("the next"))
			must(t, errors.Join(early.Recv(background, unused, 1, onStream), early.Send(background, first, 1, onStream),
				early.Recv(background, unused.Sub(0, 8), 1, onStream, shoal.InGroup(&group)),
				early.Send(background, second, 1, onStream, shoal.InGroup(&group)), group.Run(background)))
			early.Abort()
			early.read(unused) // waits for the kernels

			must(t, late.device.Replay(graph, late.stream))
			must(t, sameBytes(late.read(got), make([]byte, 8)))
			must(t, late.device.DestroyGraph(graph))
		})
	}
}
