package test

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/driver"
)

func init() {
	exercises["one-sided"] = func(m *member) error {
		return playAccesses(m, 7, accessRounds, strings.Split(os.Getenv("SHOAL_TEST_WAYS"), ",")...)
	}
}

const (
	accessRounds = 10
	// A rank puts from sourceBytes, and the longest put has several pieces on a network.
	sourceBytes = 1_200_003
)

// access is one call of a script. Without data it is a signal, and without a signal a put.
type access struct {
	origin, target, window int
	from, to, bytes        int
	puts, signals          bool
	signal                 shoal.Signal
}

// accessScript is the same on all ranks. Each origin has a share of each part of a window, in which its puts overlap.
type accessScript struct {
	rng    *rand.Rand
	ranks  int
	shares [2][]int // by window, then target
}

func newAccessScript(seed uint64, ranks int) *accessScript {
	s := &accessScript{rng: rand.New(rand.NewPCG(seed, 21)), ranks: ranks}
	for window := range s.shares {
		for range ranks {
			s.shares[window] = append(s.shares[window], []int{0, 1000, 70_001, 70_001}[s.rng.IntN(4)])
		}
		s.shares[window][s.rng.IntN(ranks)] = min(sourceBytes, 3<<20/ranks)
	}
	return s
}

// round ends each pair's calls with a signal. Some ranks make none.
func (s *accessScript) round() (calls []access) {
	someSignal := func() shoal.Signal {
		return shoal.Signal{Context: s.rng.IntN(2) * (shoal.MaxContexts - 1), Index: s.rng.IntN(2) * (shoal.MaxSignals - 1)}
	}
	for origin := range s.ranks {
		owed := map[int]bool{}
		for range s.rng.IntN(3) * s.rng.IntN(12) {
			a := access{origin: origin, target: s.rng.IntN(s.ranks), window: s.rng.IntN(2), signal: someSignal()}
			share := s.shares[a.window][a.target]
			a.bytes = min(share, s.rng.IntN([]int{1, 40, 20_000, 2 * sourceBytes}[s.rng.IntN(4)]))
			a.from, a.to = s.rng.IntN(sourceBytes-a.bytes+1), s.rng.IntN(share-a.bytes+1)
			if s.rng.IntN(2) == 0 {
				a.from, a.to = a.from&^15, a.to&^15
			}
			kind := s.rng.IntN(5)
			a.to, a.puts, a.signals = a.to+origin*share, kind > 0, kind < 3
			calls, owed[a.target] = append(calls, a), !a.signals
		}
		for _, target := range slices.Sorted(maps.Keys(owed)) {
			if owed[target] {
				calls = append(calls, access{origin: origin, target: target, signals: true, signal: someSignal()})
			}
		}
	}
	return calls
}

func sourceOf(rank, version int) []byte {
	data := make([]byte, sourceBytes)
	_, _ = rand.NewChaCha8([32]byte{byte(rank), byte(version)}).Read(data)
	return data
}

// accessPlayer is one rank's side of a script. The reference is a copy of its memory, to which it applies the script.
type accessPlayer struct {
	*member
	source    shoal.Buffer
	guarded   [2]shoal.Buffer
	windows   [2]*shoal.Window
	reference [2][]byte
	version   int
	// ways collects what has carried the puts to other ranks.
	ways map[string]bool
}

// playAccesses wants the puts to other ranks to take only the given ways, if there are any.
func playAccesses(m *member, seed uint64, rounds int, ways ...string) (err error) {
	m.used = 0
	s, p := newAccessScript(seed, m.Size()), &accessPlayer{member: m, source: m.take(sourceBytes), ways: map[string]bool{}}
	length := func(window int) int { return 2*guardBytes + window + m.Size()*s.shares[window][m.Rank()] }
	if p.guarded[0], err = m.Alloc(background, shoal.Uint8, length(0)); err != nil {
		return err
	}
	p.guarded[1] = m.take(length(1))
	for i, b := range p.guarded {
		p.reference[i] = slices.Repeat([]byte{0xa5}, b.Len())
		m.write(b, p.reference[i])
		if p.windows[i], err = m.OpenWindow(background, b.Sub(guardBytes+i, b.Len()-guardBytes)); err != nil {
			return err
		}
	}
	var sourceWindow *shoal.Window
	for round := range rounds {
		if round == rounds/2 { // an adapter reads a source only in a window
			sourceWindow, err = m.OpenWindow(background, p.source)
		}
		if err = cmp.Or(err, p.play(s.round(), round)); err != nil {
			return fmt.Errorf("seed %d, round %d: %w", seed, round, err)
		}
	}
	for way := range p.ways {
		if len(ways) > 0 && !slices.Contains(ways, way) {
			return fmt.Errorf("a put went by %q, and not by any of %q", way, ways)
		}
	}
	return errors.Join(p.closeUnderPuts(s.round()), sourceWindow.Close(background), m.Free(background, p.guarded[0]))
}

// play makes the calls in one of five manners.
func (p *accessPlayer) play(calls []access, round int) error {
	var group shoal.Group
	var handle shoal.Handle
	var options []shoal.Option
	if p.device != nil && round%5 != 0 {
		options = append(options, shoal.OnStream(p.stream))
	}
	all := func(more ...shoal.Option) error {
		return cmp.Or(p.put(calls, append(more, options...)), p.wait(calls, append(more, options...)))
	}
	run := func() error { return all() }
	switch round % 5 {
	case 1:
		run = func() error { return errors.Join(all(shoal.Async(&handle)), handle.Wait(background)) }
	case 2: // the waits join first, and a collective too
		run = func() error {
			joining := append([]shoal.Option{shoal.InGroup(&group)}, options...)
			return errors.Join(p.wait(calls, joining), p.Barrier(background, joining...), p.put(calls, joining), group.Run(background))
		}
	case 3: // every put is complete before any rank waits
		run = func() error {
			return cmp.Or(p.put(calls, options), p.settle(), p.Barrier(background), p.wait(calls, options))
		}
	case 4:
		if p.device != nil {
			graph, err := p.device.Capture(p.stream, run)
			if err != nil {
				return err
			}
			defer func(graph driver.Graph) { _ = p.device.DestroyGraph(graph) }(graph)
			run = func() error { return p.device.Replay(graph, p.stream) }
		}
		if err := p.check(calls, run); err != nil {
			return err
		}
	}
	return p.check(calls, run)
}

func (p *accessPlayer) settle() error {
	if p.device == nil {
		return nil
	}
	return p.Wait(background, p.stream)
}

func (p *accessPlayer) check(calls []access, run func() error) error {
	p.version++
	p.write(p.source, sourceOf(p.Rank(), p.version))
	if err := errors.Join(p.Barrier(background), p.inStep(run)); err != nil {
		return err
	}
	p.write(p.source, make([]byte, sourceBytes)) // no put may still be reading it
	return errors.Join(p.compare(calls), p.Barrier(background))
}

func (p *accessPlayer) compare(calls []access) error {
	sources := map[int][]byte{}
	for _, a := range calls {
		if a.puts && a.target == p.Rank() {
			if sources[a.origin] == nil {
				sources[a.origin] = sourceOf(a.origin, p.version)
			}
			copy(p.reference[a.window][guardBytes+a.window+a.to:], sources[a.origin][a.from:][:a.bytes])
		}
	}
	return errors.Join(sameBytes(p.read(p.guarded[0]), p.reference[0]), sameBytes(p.read(p.guarded[1]), p.reference[1]))
}

func (p *accessPlayer) put(calls []access, options []shoal.Option) (err error) {
	var choice shoal.Choice
	options = append(slices.Clip(options), shoal.Explain(&choice))
	for _, a := range calls {
		switch w, src := p.windows[a.window], p.source.Sub(a.from, a.from+a.bytes); {
		case a.origin != p.Rank() || err != nil:
			continue
		case !a.puts:
			err = p.Signal(background, a.target, a.signal, options...)
		case a.signals:
			err = w.PutSignal(background, src, a.target, a.to, a.signal, options...)
		default:
			err = w.Put(background, src, a.target, a.to, options...)
		}
		if a.puts && a.bytes > 0 && a.target != p.Rank() {
			if strings.HasSuffix(choice.Network, " GDRDMA") {
				choice.Transports = "GPUDirect"
			}
			p.ways[choice.Transports] = true
		}
	}
	return err
}

// wait names a counter once for each signal, unless the signals follow each other.
func (p *accessPlayer) wait(calls []access, options []shoal.Option) error {
	var expected []shoal.Expected
	for _, a := range calls {
		switch last := len(expected) - 1; {
		case !a.signals || a.target != p.Rank():
		case last >= 0 && expected[last].Peer == a.origin && expected[last].Signal == a.signal:
			expected[last].Count++
		default:
			expected = append(expected, shoal.Expected{Peer: a.origin, Count: 1, Signal: a.signal})
		}
	}
	return p.WaitSignal(background, expected, options...)
}

// closeUnderPuts wants the data of puts for which nobody has waited.
func (p *accessPlayer) closeUnderPuts(calls []access) error {
	var handle shoal.Handle
	p.version++
	p.write(p.source, sourceOf(p.Rank(), p.version))
	return errors.Join(p.put(calls, []shoal.Option{shoal.Async(&handle)}), p.windows[0].Close(background), p.windows[1].Close(background),
		p.compare(calls), handle.Wait(background), p.wait(calls, nil))
}

func (w *world) playAccesses(t *testing.T, seeds int, ways ...string) {
	t.Helper()
	for seed := range seeds {
		w.each(t, func(m *member) error {
			err := playAccesses(m, uint64(100*m.Size()+seed), accessRounds, ways...)
			if err != nil {
				m.Abort()
			}
			return err
		})
	}
}

func TestOneSidedInMemory(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		for _, size := range []int{1, 2, 4} {
			w := newWorld(t, e, size)
			w.playAccesses(t, map[engine]int{onHost: 3, onGPU: 1}[e], "shared-host", "peer-memory")
			must(t, w.close())
		}
	})
}

func TestOneSidedOverNetworks(t *testing.T) {
	eachNet(t, func(t *testing.T) {
		t.Setenv("NCCL_P2P_DISABLE", "1")
		bothEngines(t, func(t *testing.T, e engine) {
			newWorld(t, e, 3).playAccesses(t, map[engine]int{onHost: 2, onGPU: 1}[e], "network")
		})
	})
}

func TestOneSidedOverAPlugin(t *testing.T) {
	t.Run("host", func(t *testing.T) {
		p := usePlugin(t, 12)
		w := newWorld(t, onHost, 3)
		w.playAccesses(t, 2, "network")
		if must(t, w.close()); p.Count("received") < 4<<20 {
			t.Errorf("the plugin delivered %d bytes", p.Count("received"))
		}
	})
	// With LATE_WRITES, the data is wrong unless it is flushed before its signal is counted.
	for name, kinds := range map[string]int{"dma-buf": 7, "peer memory": 3} {
		t.Run(name, func(t *testing.T) {
			direct := driver.GPUDirect{DmaBuf: true, PeerMemory: true, NeedsFlush: true}
			w, p := gpusWithAdapters(t, 12, 2, direct, fmt.Sprint("MEMORY_KINDS=", kinds), "LATE_WRITES=1")
			w.playAccesses(t, 1, "GPUDirect")
			must(t, w.close())
			if from, to := p.Count("sent_from_device"), p.Count("received_on_device"); from < 1<<20 || to < 1<<20 {
				t.Errorf("%d bytes came from a GPU, and %d went to one", from, to)
			}
		})
	}
}

func TestOneSidedAcrossHosts(t *testing.T) {
	for name, c := range map[string]struct {
		hosts []map[int]engine
		ways  string
	}{
		"host":  {[]map[int]engine{{0: onHost, 2: onHost}, {1: onHost, 3: onHost}}, "shared-host,network"},
		"gpu":   {[]map[int]engine{{0: onGPU, 2: onGPU}, {1: onGPU}}, "peer-memory,network"},
		"mixed": {[]map[int]engine{{0: onHost, 1: onGPU, 2: onHost}, {3: onGPU}}, "shared-host,network"},
	} {
		t.Run(name, func(t *testing.T) { runOnHosts(t, c.hosts, "SHOAL_TEST_EXERCISE=one-sided", "SHOAL_TEST_WAYS="+c.ways) })
	}
}
