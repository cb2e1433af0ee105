package msccl

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/symbolic"
	"github.com/shoal/shoal/internal/plan/verify"
)

// A sketch writes an out-of-place file. Each step gets a block of its own and waits for the one
// before it on its rank, so steps happen in the order in which they are added.
type sketch struct {
	symbolic.Call
	blocks            [][]string // by rank
	channels, scratch int
}

func newSketch(c plan.Collective, ranks, chunksPerPart int) *sketch {
	return &sketch{Call: symbolic.Call{Collective: c, Ranks: ranks, ChunksPerPart: chunksPerPart}, blocks: make([][]string, ranks)}
}

// add takes chunks spelled as "i3".
func (s *sketch) add(rank, send, recv int, kind, src, dst string) {
	id := len(s.blocks[rank])
	s.blocks[rank] = append(s.blocks[rank], fmt.Sprintf(`<tb id="%d" send="%d" recv="%d" chan="%d"><step s="0" type="%s" `+
		`srcbuf="%s" srcoff="%s" dstbuf="%s" dstoff="%s" cnt="1" depid="%d" deps="0" hasdep="1"/></tb>`,
		id, send, recv, s.channels, kind, src[:1], src[1:], dst[:1], dst[1:], id-1))
}

func (s *sketch) local(rank int, kind, src, dst string) { s.add(rank, none, none, kind, src, dst) }

// fetch copies a chunk into fresh scratch on a rank, and returns its name there.
func (s *sketch) fetch(from held, rank int) held {
	to := held{rank, fmt.Sprint("s", s.scratch)}
	s.scratch++
	if from.rank == rank {
		s.local(rank, "cpy", from.chunk, to.chunk)
		return to
	}
	s.channels++
	s.add(from.rank, rank, none, "s", from.chunk, to.chunk)
	s.add(rank, none, from.rank, "r", from.chunk, to.chunk)
	return to
}

type held struct {
	rank  int
	chunk string
}

func (s *sketch) String() string {
	text := fmt.Sprintf(`<algo proto="Simple" nchunksperloop="%d" ngpus="%d" coll="%s" inplace="0">`,
		s.ChunksPerPart*sizeFactor(s.Collective, s.Ranks), s.Ranks, s.Collective)
	for rank, blocks := range s.blocks {
		text += fmt.Sprintf("\n"+`<gpu id="%d" i_chunks="%d" o_chunks="%d" s_chunks="%d">%s</gpu>`,
			rank, s.Chunks(plan.Input), s.Chunks(plan.Output), s.scratch, strings.Join(blocks, "\n"))
	}
	return text + "</algo>"
}

// sumAtRandom adds up an input chunk along a random tree, with detours, and returns where the sum is.
// Some partial sums are made on two ranks, so that values have several uses.
func (s *sketch) sumAtRandom(chunk int, random *rand.Rand) []held {
	var terms [][]held
	for _, rank := range random.Perm(s.Ranks) {
		terms = append(terms, []held{{rank, fmt.Sprint("i", chunk)}})
	}
	for len(terms) > 1 {
		a, b := terms[0], terms[1]
		var copies []held
		for range 1 + random.IntN(2) {
			sum := s.fetch(a[random.IntN(len(a))], random.IntN(s.Ranks))
			s.local(sum.rank, "re", s.fetch(b[random.IntN(len(b))], sum.rank).chunk, sum.chunk)
			copies = append(copies, sum)
		}
		terms = append(terms[2:], copies)
		random.Shuffle(len(terms), func(i, j int) { terms[i], terms[j] = terms[j], terms[i] })
	}
	return terms[0]
}

func randomFile(random *rand.Rand) *sketch {
	s := newSketch(plan.Collective(random.IntN(int(plan.Barrier))), 1+random.IntN(4), 1+random.IntN(2))
	if s.Collective.Rooted() {
		s.Root = random.IntN(s.Ranks)
	}
	copies := map[datum][]held{}
	for _, rank := range random.Perm(s.Ranks) {
		for output := 0; s.Has(rank, plan.Output) && output < s.Chunks(plan.Output); output++ {
			from, input := s.Source(rank, output)
			key := datum{from, input}
			if copies[key] == nil && from == symbolic.Everyone {
				copies[key] = s.sumAtRandom(input, random)
			} else if copies[key] == nil {
				copies[key] = []held{{from, fmt.Sprint("i", input)}}
			}
			at := copies[key][random.IntN(len(copies[key]))]
			for range random.IntN(3) {
				at = s.fetch(at, random.IntN(s.Ranks))
			}
			at = s.fetch(at, rank)
			copies[key] = append(copies[key], at)
			s.local(rank, "cpy", at.chunk, fmt.Sprint("o", output))
		}
	}
	return s
}

func TestAnyRightFileCanBeLowered(t *testing.T) {
	for seed := range uint64(1500) {
		s := randomFile(rand.New(rand.NewPCG(seed, 0)))
		p, err := lower(s.String())
		if err != nil {
			t.Fatalf("seed %d: %v\n%s", seed, err, s)
		}
		if p.Root != s.Root {
			t.Fatalf("seed %d: the root of %s is %d, not %d", seed, s.Collective, s.Root, p.Root)
		}
	}
}

func TestChainsOfSumsBecomeOneSumInRankOrder(t *testing.T) {
	s := newSketch(plan.AllReduce, 5, 1)
	for rank := range s.Ranks {
		s.local(rank, "cpy", "i0", "o0")
		for hop := 1; hop < s.Ranks; hop++ {
			s.local(rank, "re", s.fetch(held{(rank + hop) % s.Ranks, "i0"}, rank).chunk, "o0")
			s.fetch(held{rank, "o0"}, 0) // never used, so it must not keep the chain from folding
		}
	}
	p, err := lower(s.String())
	if err != nil {
		t.Fatal(err)
	}
	report, err := verify.Inspect(p)
	if program := p.Programs[2]; err != nil || !report.RankOrder || program.Scratch != 0 || len(program.Channels[0]) != 2 {
		t.Errorf("got %+v, %+v, %v", program, report, err)
	}
}

func TestRanksThatWouldGetDifferentBitsAreRefused(t *testing.T) {
	s := newSketch(plan.AllReduce, 3, 1)
	for rank := range s.Ranks {
		sum := held{rank, "i0"}
		for hop := 1; hop < s.Ranks; hop++ {
			sum = s.fetch(sum, (rank+hop)%s.Ranks)
			s.local(sum.rank, "re", "i0", sum.chunk)
		}
		s.local(sum.rank, "cpy", sum.chunk, "o0")
	}
	_, err := lower(s.String())
	if want := "rank 1, block 6, step 0: output chunk 0 is added up in another order"; err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestManyChunksShareChannels(t *testing.T) {
	const chunks = 1000
	text := strings.NewReplacer(`loop="2"`, fmt.Sprintf(`loop="%d"`, chunks), `chunks="2"`, fmt.Sprintf(`chunks="%d"`, chunks),
		`cnt="2"`, fmt.Sprintf(`cnt="%d"`, chunks)).Replace(contents(t, pairPath))
	p, err := lower(text)
	if err != nil {
		t.Fatal(err)
	}
	if program := p.Programs[0]; len(program.Channels) != plan.MaxChannels || program.Scratch != 0 {
		t.Errorf("got %d channels and %d scratch chunks", len(program.Channels), program.Scratch)
	}
}

func TestSendsBeyondTheBufferDeadlock(t *testing.T) {
	for messages, want := range map[int]string{connectionSlots: "never written", connectionSlots + 1: "step 8: deadlock"} {
		text := `<algo proto="LL" nchunksperloop="1" ngpus="2" coll="allreduce" inplace="0">`
		for rank := range 2 {
			text += fmt.Sprintf(`<gpu id="%d" i_chunks="1" o_chunks="1" s_chunks="1">`+
				`<tb id="0" send="%d" recv="%[2]d" chan="0">`, rank, 1-rank)
			for i := range 2 * messages {
				text += fmt.Sprintf(`<step s="%d" type="%c" srcbuf="i" srcoff="0" dstbuf="s" dstoff="0" cnt="1" `+
					`depid="-1" hasdep="0"/>`, i, "sr"[i/messages])
			}
			text += "</tb></gpu>"
		}
		if _, err := lower(text + "</algo>"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%d messages: got %v, want %s", messages, err, want)
		}
	}
}
