package test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/plan"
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

// With two blocks, a thread has many packs, and a block many turns of rows. Odd lengths and a divisor of 3 or 5 take one pack at a time.
func TestInlineSumsOfManyPacksForEachThread(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	for _, size := range []int{2, 3, 4, 5, 8} {
		w, rng := newWorld(t, onGPU, size), rand.New(rand.NewPCG(scheduleSeed, uint64(size)))
		for i, route := range epilogueRoutes[:2] {
			count := 64 * (100 + rng.IntN(20)) * max(1, i*size/2)
			for _, tr := range []trial{{Count: count}, {Count: count + 3, Op: shoal.Avg}, {Count: count + 8, Op: shoal.Avg, Misaligned: 0b10}} {
				tr.Collective, tr.Algorithm, tr.Protocol = plan.AllReduce, route.algorithm, route.protocol
				tr.Type, tr.InPlace, tr.Seed = shoal.Type(normTypes[rng.IntN(len(normTypes))]), rng.Uint64(), rng.Uint64()
				if kernel := w.run(t, tr).choice.Kernel; kernel != route.kernel {
					t.Errorf("%d ranks ran %+v with %s, want %s", size, tr, kernel, route.kernel)
				}
			}
			for _, hidden := range []int{200, 509, 512, 1024 << i} {
				tr := normTrial{Norm: reduce.Norm{Type: reduce.BFloat16, Hidden: hidden}, Rows: count / hidden, Algorithm: route.algorithm, Protocol: route.protocol}
				if kernel := w.runEpilogue(t, tr.drawOptions(rng)); kernel != route.kernel {
					t.Errorf("%d ranks ran %+v with %s, want %s", size, tr, kernel, route.kernel)
				}
			}
		}
		must(t, w.close())
	}
}

// The calls that were queued behind an aborted one still run, and would have its number and its slots.
func TestALatePeerNeverGetsTheCallAfterAnAbortedOne(t *testing.T) {
	allReduce := func(m *member, dst, src shoal.Buffer, options ...shoal.Option) error {
		return m.AllReduce(background, dst.Sub(0, src.Len()), src, shoal.Sum, options...)
	}
	allGather := func(m *member, dst, src shoal.Buffer, options ...shoal.Option) error {
		return m.AllGather(background, dst, src, options...)
	}
	// A row has one block, and the plain call spreads the same part of the slots over several.
	withBias := func(m *member, dst, src shoal.Buffer, options ...shoal.Option) error {
		return m.AllReduceWithBias(background, dst.Sub(0, src.Len()), src, dst.Sub(src.Len(), 2*src.Len()), shoal.Sum, options...)
	}
	type call func(m *member, dst, src shoal.Buffer, options ...shoal.Option) error
	const count = 500
	for name, c := range map[string]struct {
		element     shoal.Type
		first, next call
	}{
		"without flags": {shoal.Float32, allReduce, allReduce}, "with flags": {shoal.Int32, allReduce, allReduce},
		"exchange": {shoal.Int32, allGather, allGather}, "more blocks": {shoal.Float32, withBias, allReduce},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, onGPU, 2)
			early, late := w.ranks[0], w.ranks[1]
			queue := func(call call, m *member, dst, src shoal.Buffer) error {
				return call(m, dst, src, shoal.WithAlgorithm(shoal.DDAFlat), shoal.WithProtocol(shoal.LL), shoal.OnStream(m.stream))
			}
			dst, src := zeros(late, c.element, 2*count), zeros(late, c.element, count)
			graph, err := late.device.Capture(late.stream, func() error { return queue(c.first, late, dst, src) })
			must(t, err)

			const next = 0x42
			unused, first, second := zeros(early, c.element, 2*count), zeros(early, c.element, count), early.place(c.element, bytes.Repeat([]byte{next}, 4*count))
			must(t, errors.Join(queue(c.first, early, unused, first), queue(c.next, early, unused, second)))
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
