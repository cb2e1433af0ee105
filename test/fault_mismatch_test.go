package test

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// Ranks 0 and 1 agree, and rank 2 differs. Each side's data, and its sums, have bytes of their own.
const (
	oddRank            = 2
	usualByte, oddByte = 0x01, 0x10
	mismatchCount      = 96 << 10
)

// side is one rank's part in a mismatch.
type side struct {
	*actor
	dst, src shoal.Buffer
}

func either[T any](s side, usual, odd T) T {
	if s.Rank() == oddRank {
		return odd
	}
	return usual
}

func (s side) sum(count int, options ...shoal.Option) error {
	return s.AllReduce(s.ctx, s.dst.Sub(0, count), s.src.Sub(0, count), shoal.Sum, options...)
}

// transfer has the odd rank send to rank 0.
func (s side) transfer(sent shoal.Buffer) error {
	switch s.Rank() {
	case oddRank:
		return s.Send(s.ctx, sent, 0)
	case 0:
		return s.Recv(s.ctx, s.dst.Sub(0, 8), oddRank)
	}
	return nil
}

type mismatch struct {
	name  string
	call  func(s side) error
	words []string
	// pair says that there is no majority to tell which of two ranks is wrong.
	pair bool
}

var mismatches = []mismatch{
	{name: "collective", words: []string{"allreduce(", "allgather("}, call: func(s side) error {
		if s.Rank() == oddRank {
			return s.AllGather(s.ctx, s.dst.Sub(0, 24), s.src.Sub(0, 8))
		}
		return s.sum(8)
	}},
	{name: "barrier", words: []string{"allreduce(", "barrier"}, call: func(s side) error {
		if s.Rank() == oddRank && s.device != nil {
			return s.Barrier(s.ctx, shoal.OnStream(s.stream))
		} else if s.Rank() == oddRank {
			return s.Barrier(s.ctx)
		}
		return s.sum(8)
	}},
	{name: "count", words: []string{"(8 x int32", "(9 x int32"}, call: func(s side) error { return s.sum(either(s, 8, 9)) }},
	{name: "empty", words: []string{"(8 x int32", "(0 x int32"}, call: func(s side) error { return s.sum(either(s, 8, 0)) }},
	{name: "count that selects another algorithm", words: []string{"dda-flat", "(98304 x int32"}, call: func(s side) error {
		return s.sum(either(s, 2, mismatchCount))
	}},
	{name: "algorithm", words: []string{"ring/", "tree/"}, call: func(s side) error {
		return s.sum(4096, shoal.WithAlgorithm(either(s, shoal.Ring, shoal.Tree)))
	}},
	{name: "protocol", words: []string{"/ll)", "/simple)"}, call: func(s side) error {
		return s.sum(64, shoal.WithProtocol(either(s, shoal.LL, shoal.Simple)))
	}},
	{name: "type", words: []string{"x int32", "x uint32"}, call: func(s side) error {
		t := either(s, shoal.Int32, shoal.Uint32)
		return s.AllReduce(s.ctx, s.dst.Sub(0, 8).As(t), s.src.Sub(0, 8).As(t), shoal.Sum)
	}},
	{name: "operation", words: []string{"sum", "max"}, call: func(s side) error {
		return s.AllReduce(s.ctx, s.dst, s.src, either(s, shoal.Sum, shoal.Max))
	}},
	{name: "root", words: []string{"root 0", "root 1"}, call: func(s side) error {
		return s.Broadcast(s.ctx, s.dst.Sub(0, 8), s.src.Sub(0, 8), either(s, 0, 1))
	}},
	{name: "two roots", words: []string{"root 0", "root 2"}, call: func(s side) error {
		return s.Broadcast(s.ctx, s.dst.Sub(0, 8), s.src.Sub(0, 8), either(s, 0, oddRank))
	}},
	{name: "two roots that both wait", words: []string{"root 0", "root 2"}, call: func(s side) error {
		return s.Reduce(s.ctx, s.dst.Sub(0, 8), s.src.Sub(0, 8), shoal.Sum, either(s, 0, oddRank))
	}},
	{name: "per-rank counts", words: []string{"up to 8 x", "up to 9 x"}, call: func(s side) error {
		own := either(s, 8, 9)
		return s.AllGatherV(s.ctx, s.dst.Sub(0, 16+own), s.src.Sub(0, own), []int{8, 8, own})
	}},
	{name: "all-to-all counts", pair: true, words: []string{"count of 3 where", "has 2"}, call: func(s side) error {
		// Only the wrong part has data to cross between the sides.
		sent, received := either(s, []int{0, 0, 0}, []int{3, 0, 0}), []int{0, 0, 0}
		if s.Rank() == 0 {
			received[oddRank] = 2
		}
		offsets := shoal.Slice([]int{0, 4, 8})
		return s.AllToAllV(s.ctx, s.dst, s.src,
			shoal.Layout{Counts: shoal.Slice(received), Offsets: offsets}, shoal.Layout{Counts: shoal.Slice(sent), Offsets: offsets})
	}},
	{name: "longer send", pair: true, words: []string{"send(98304 x int32", "recv(8 x int32"}, call: func(s side) error {
		return s.transfer(s.src)
	}},
	{name: "shorter send", pair: true, words: []string{"send(7 x int32", "recv(8 x int32"}, call: func(s side) error {
		return s.transfer(s.src.Sub(0, 7))
	}},
	{name: "type of a send", pair: true, words: []string{"send(8 x float32", "recv(8 x int32"}, call: func(s side) error {
		return s.transfer(s.src.Sub(0, 8).As(shoal.Float32))
	}},
}

func (a *actor) takeSide() side {
	s := side{actor: a}
	a.used = 0
	s.dst, s.src = a.fill(mismatchCount, poison), a.fill(mismatchCount, either[byte](s, usualByte, oddByte))
	return s
}

func (s side) judge(err error) error {
	err = s.wantSticky(s.orLaterError(err))
	if !s.holdsOnly(s.dst, either(s, []byte{poison, usualByte, 2 * usualByte}, []byte{poison, oddByte})...) {
		return errors.New("the other side's data has reached the destination")
	}
	if !s.holdsOnly(s.src, either[byte](s, usualByte, oddByte)) {
		return errors.New("the source has changed")
	}
	return err
}

// differ takes the index of a mismatch as its count.
var differ = defineAct("differ", func(a *actor, c cue) error {
	s := a.takeSide()
	return s.judge(mismatches[c.Count].call(s))
})

func (c *cast) checkMismatch(index int) {
	c.t.Helper()
	m, culprits := mismatches[index], []int{oddRank}
	if m.pair {
		culprits = []int{0, oddRank}
	}
	c.succeed(cue{Act: sumOnce, Count: 8})
	endings := c.within(time.Second, c.start(cue{Act: differ, Count: index}))
	c.wantMismatch(endings, culprits...)
	c.wantWords(endings, m.words...)
}

// wantMismatch lets a rank be blamed along with the culprits if the error says that there was no majority yet.
func (c *cast) wantMismatch(endings map[int]ending, culprits ...int) {
	c.t.Helper()
	for rank, e := range endings {
		want := culprits
		if strings.Contains(e.Message, "no such call is known") && slices.Contains(e.ranks(), culprits[0]) {
			want = e.ranks()
		}
		c.wantBlame(map[int]ending{rank: e}, shoal.ErrMismatch, want...)
	}
}

func TestMismatch(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		for index, m := range mismatches {
			t.Run(m.name, func(t *testing.T) {
				if v.processes {
					t.Parallel()
				}
				v.open(t, 3).checkMismatch(index)
			})
		}
	}, overSharedMemory, overTCP, inOneGPUContext)
}

var (
	// captureSums makes two graphs, which differ on the odd rank.
	captureSums = defineAct("capture sums", func(a *actor, _ cue) error {
		s := a.takeSide()
		for _, count := range []int{8, either(s, 8, 9)} {
			graph, err := a.device.Capture(a.stream, func() error { return s.sum(count, shoal.OnStream(a.stream)) })
			if err != nil {
				return err
			}
			a.graphs = append(a.graphs, graph)
		}
		return nil
	})

	// replay takes the index of a graph as its count.
	replay = defineAct("replay", func(a *actor, c cue) error {
		s := a.takeSide()
		for range 3 {
			if err := a.device.Replay(a.graphs[c.Count], a.stream); err != nil {
				return err
			}
		}
		if err := a.Wait(a.ctx, a.stream); err != nil {
			return s.judge(err)
		}
		return nil
	})

	destroyGraphs = defineAct("destroy graphs", func(a *actor, _ cue) error {
		return errors.Join(a.device.DestroyGraph(a.graphs[0]), a.device.DestroyGraph(a.graphs[1]))
	})
)

func (c *cast) checkMismatchedReplay() {
	c.t.Helper()
	c.succeed(cue{Act: captureSums})
	c.succeed(cue{Act: replay, Count: 0})
	endings := c.within(time.Second, c.start(cue{Act: replay, Count: 1}))
	c.wantMismatch(endings, oddRank)
	c.wantWords(endings, "GPU collective 4", "(8 x int32", "(9 x int32")
	c.succeed(cue{Act: destroyGraphs})
}

func TestMismatchInAReplayedGraph(t *testing.T) { inOneGPUContext.open(t, 3).checkMismatchedReplay() }

// gatherOften takes the number of calls as its count. The odd rank's first differs.
var gatherOften = defineAct("gather often", func(a *actor, c cue) (err error) {
	s := a.takeSide()
	for i, count := 0, either(s, 1, 2); i < c.Count && err == nil; i, count = i+1, 1 {
		err = s.Gather(s.ctx, s.dst.Sub(0, 3*count), s.src.Sub(0, count), 0)
	}
	return err
})

func TestMismatchThatHasLeftTheFlightRecorder(t *testing.T) {
	t.Parallel()
	c := overTCP.open(t, 3)
	c.succeed(cue{Act: sumOnce, Count: 8}) // connects them
	c.start(cue{Act: gatherOften, Count: 200}, 1, oddRank)
	time.Sleep(2 * underWay)
	endings := c.start(cue{Act: gatherOften, Count: 200}, 0)()
	c.wantBlame(endings, shoal.ErrMismatch, oddRank)
	c.wantWords(endings, "gather(1 x int32", "gather(2 x int32")
}

// With so many calls queued behind it, the flight recorders cannot show the mismatch: the refused message must.
func TestMismatchInALongCallWithManyBehindIt(t *testing.T) {
	for _, collective := range []plan.Collective{plan.AllReduce, plan.AllGather, plan.AllToAll} {
		ctx, cancel := context.WithTimeout(background, 5*time.Second)
		defer cancel()
		for _, err := range newWorld(t, onHost, 2).try(func(m *member) error {
			s := trial{Collective: collective, Type: shoal.Int32, Count: 100_000 + 16*m.Rank()}.write(2)
			handles := make([]shoal.Handle, 100)
			err := s.prepare(m, s.stage(m))(shoal.Async(&handles[0]))
			for i := 1; i < len(handles) && err == nil; i++ {
				err = m.Barrier(background, shoal.Async(&handles[i]))
			}
			return cmp.Or(err, handles[0].Wait(ctx))
		}) {
			if !errors.Is(err, shoal.ErrMismatch) || ctx.Err() != nil {
				t.Errorf("%v gave %v, with the deadline's error %v", collective, err, ctx.Err())
			}
		}
	}
}

// bypassRank0 has the odd rank give to rank 1 as often as its count says, while rank 0 expects a broadcast from it.
var bypassRank0 = defineAct("bypass rank 0", func(a *actor, c cue) (err error) {
	data := a.fill(8, 1)
	if a.Rank() == 0 {
		return a.Broadcast(a.ctx, data, data, oddRank)
	}
	for i := 0; i < c.Count && err == nil; i++ {
		err = a.Reduce(a.ctx, data, data, shoal.Sum, 1)
	}
	return err
})

// A rank's final status holds only its flight recorder, so nothing can show what its early calls were. It is still named.
func TestMismatchThatAClosedRankHasForgotten(t *testing.T) {
	t.Parallel()
	c := overTCP.open(t, 3)
	c.succeed(cue{Act: sumOnce, Count: 8})
	c.succeed(cue{Act: bypassRank0, Count: 200}, oddRank)
	c.succeed(cue{Act: closeComm}, oddRank)
	c.wantBlame(c.within(2*time.Second, c.start(cue{Act: bypassRank0}, 0)), shoal.ErrRankLost, oddRank)
}

var broadcastOwn = defineAct("broadcast own", func(a *actor, _ cue) error {
	data := a.fill(8, 1)
	return a.Broadcast(a.ctx, data, data, a.Rank())
})

func TestMismatchWithARankThatHasClosed(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 2)
	c.succeed(cue{Act: broadcastOwn}, 1)
	c.succeed(cue{Act: closeComm}, 1)
	c.succeed(cue{Act: broadcastOwn}, 0)
	c.wantBlame(c.within(time.Second, c.start(cue{Act: awaitError}, 0)), shoal.ErrMismatch, 0, 1)
}
