package test

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/reduce"
)

// Without flags, a word of all ones would travel as "not yet". The ranks' words meet in every pair and every place of a pack.
func TestInlineSumsCarryWordsThatLookAbsent(t *testing.T) {
	words := []uint32{0xffffffff, 0xfffffffe, 0, 0x80000000, 0x80008000, 0x3c00ffff, 0xffff3c00}
	var own, other []uint32
	for i := range 4 * len(words) * len(words) {
		own, other = append(own, words[i%len(words)]), append(other, words[i/len(words)%len(words)])
	}
	inputs := [][]byte{memory.Bytes(own), memory.Bytes(other)}
	newWorld(t, onGPU, 2).each(t, func(m *member) (err error) {
		for _, route := range epilogueRoutes[:2] {
			for _, element := range normTypes {
				var choice shoal.Choice
				b := m.place(shoal.Type(element), inputs[m.Rank()])
				err = errors.Join(err,
					m.AllReduce(background, b, b, shoal.Sum, shoal.WithAlgorithm(route.algorithm), shoal.WithProtocol(route.protocol), shoal.Explain(&choice)),
					sameBytes(m.read(b), oracle.Reduce(element, reduce.Sum, inputs)))
				if choice.Kernel != route.kernel {
					err = errors.Join(err, fmt.Errorf("%v ran with %s, want %s", element, choice.Kernel, route.kernel))
				}
			}
		}
		return err
	})
}

// The calls that were queued behind an aborted one still run, and would have its number and its slots.
func TestALatePeerNeverGetsTheCallAfterAnAbortedOne(t *testing.T) {
	allReduce := func(m *member, dst, src shoal.Buffer, options ...shoal.Option) error {
		return m.AllReduce(background, dst.Sub(0, src.Len()), src, shoal.Sum, options...)
	}
	allGather := func(m *member, dst, src shoal.Buffer, options ...shoal.Option) error {
		return m.AllGather(background, dst, src, options...)
	}
	for name, c := range map[string]struct {
		element shoal.Type
		call    func(m *member, dst, src shoal.Buffer, options ...shoal.Option) error
	}{"without flags": {shoal.Float32, allReduce}, "with flags": {shoal.Int32, allReduce}, "exchange": {shoal.Int32, allGather}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, onGPU, 2)
			early, late := w.ranks[0], w.ranks[1]
			queue := func(m *member, dst, src shoal.Buffer) error {
				return c.call(m, dst, src, shoal.WithAlgorithm(shoal.DDAFlat), shoal.WithProtocol(shoal.LL), shoal.OnStream(m.stream))
			}
			dst, src := zeros(late, c.element, 8), zeros(late, c.element, 4)
			graph, err := late.device.Capture(late.stream, func() error { return queue(late, dst, src) })
			must(t, err)

			const next = 0x42
			unused, first, second := zeros(early, c.element, 8), zeros(early, c.element, 4), early.place(c.element, bytes.Repeat([]byte{next}, 16))
			must(t, errors.Join(queue(early, unused, first), queue(early, unused, second)))
			early.Abort()
			early.read(unused) // waits for both kernels

			must(t, late.device.Replay(graph, late.stream))
			if got := late.read(dst); bytes.Contains(got, []byte{next}) {
				t.Errorf("the first call gave %x, which is the data of the peer's second", got)
			}
			must(t, late.device.DestroyGraph(graph))
		})
	}
}

// Either kernel may claim the block first, and neither can end, since the peer makes no call.
func TestAnInlineKernelBesideAnotherIsAnError(t *testing.T) {
	m := newWorld(t, onGPU, 2).ranks[0]
	if realGPU() {
		t.Skip("a real GPU may run the two streams one after the other")
	}
	b := zeros(m, shoal.Float32, 4)
	replays := map[uintptr]func() error{}
	for _, protocol := range []shoal.Protocol{shoal.LL, shoal.Simple} {
		stream, err := m.device.NewStream(true)
		must(t, err)
		graph, err := m.device.Capture(stream, func() error {
			return m.AllReduce(background, b, b, shoal.Sum, shoal.WithAlgorithm(shoal.DDAFlat), shoal.WithProtocol(protocol), shoal.OnStream(stream))
		})
		must(t, err)
		replays[stream] = func() error { return m.device.Replay(graph, stream) }
		t.Cleanup(func() { must(t, errors.Join(m.device.DestroyGraph(graph), m.device.DestroyStream(stream))) })
	}
	for _, replay := range replays {
		must(t, replay())
	}
	for stream := range replays {
		wantText(t, m.Wait(background, stream), "ran at once")
	}
}
