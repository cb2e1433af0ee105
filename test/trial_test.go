package test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"unsafe"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// trial is one collective, checked against a model that shares no code with the engines.
type trial struct {
	Collective plan.Collective
	Algorithm  shoal.Algorithm
	Protocol   shoal.Protocol
	Type       shoal.Type
	Op         shoal.Op
	Count      int
	Root       int
	// Varying gives ranks their own counts, up to Count.
	Varying, LayoutOnDevice bool
	PreMultiply             bool
	// InPlace and Misaligned have a bit for each rank, since neither need be the same on all.
	InPlace, Misaligned uint64
	Seed                uint64
}

// script is a trial's data.
type script struct {
	trial
	size int
	// counts[i][j] is the elements of the part that goes from rank i to rank j.
	counts          [][]int
	inputs, outputs [][]byte // nil where a rank has none
	factors         [][]byte
}

const (
	guardBytes = 64
	// Data repeats after so many elements, since the model is slow. No piece's length is a multiple of this prime.
	period = 8191
)

func repeated(tile []byte, length int) []byte {
	return bytes.Repeat(tile, call.CeilDiv(length, max(1, len(tile))))[:length:length]
}

func (tr trial) orderMatters() bool {
	return tr.Algorithm != 0 && tr.Algorithm != shoal.DDAFlat && tr.Algorithm != shoal.DDATree
}

func (tr trial) write(size int) *script {
	rng := rand.New(rand.NewPCG(tr.Seed, 0))
	s := &script{trial: tr, size: size, inputs: make([][]byte, size), outputs: make([][]byte, size)}
	s.drawCounts(rng)
	t, bytesOf := reduce.Type(tr.Type), func(count int) int { return count * tr.Type.Size() }
	inParts, _ := tr.Collective.Parts(size)
	for rank := range size {
		count := s.counts[rank][0]
		if inParts > 1 {
			count = sum(s.counts[rank])
		}
		s.inputs[rank] = repeated(oracle.Wild(rng, t, min(count, period)), bytesOf(count))
	}
	var reduced []byte
	if tr.Collective.Reduces() {
		reduced = s.reduce(rng)
	}
	part := func(data []byte, from, to int) []byte {
		return data[bytesOf(sum(s.counts[from][:to])):][:bytesOf(s.counts[from][to])]
	}
	for rank := range size {
		out := []byte{}
		switch tr.Collective {
		case plan.AllReduce, plan.Reduce:
			out = reduced
		case plan.ReduceScatter:
			out = part(reduced, 0, rank)
		case plan.Broadcast:
			out = s.inputs[tr.Root]
		case plan.Scatter:
			out = part(s.inputs[tr.Root], tr.Root, rank)
		case plan.AllGather, plan.Gather:
			out = append(out, slices.Concat(s.inputs...)...)
		case plan.AllToAll:
			for from := range size {
				out = append(out, part(s.inputs[from], from, rank)...)
			}
		}
		s.outputs[rank] = out
	}
	for rank := range size {
		if rank != tr.Root && (tr.Collective == plan.Reduce || tr.Collective == plan.Gather) {
			s.outputs[rank] = nil
		}
		if rank != tr.Root && (tr.Collective == plan.Broadcast || tr.Collective == plan.Scatter) {
			s.inputs[rank] = nil
		}
	}
	return s
}

func (s *script) drawCounts(rng *rand.Rand) {
	draw := func() int {
		if !s.Varying {
			return s.Count
		}
		return []int{0, s.Count, rng.IntN(s.Count + 1), rng.IntN(s.Count + 1)}[rng.IntN(4)]
	}
	byRank := make([]int, s.size)
	for rank := range byRank {
		byRank[rank] = draw()
	}
	for from := range s.size {
		row := slices.Clone(byRank)
		for to := range row {
			switch s.Collective {
			case plan.AllGather:
				row[to] = byRank[from]
			case plan.AllToAll:
				row[to] = draw()
			}
		}
		s.counts = append(s.counts, row)
	}
}

func (s *script) reduce(rng *rand.Rand) []byte {
	t, op := reduce.Type(s.Type), reduce.Op(s.Op)
	length := len(s.inputs[0])
	count := min(length/t.Size(), period)
	if s.orderMatters() {
		for rank, tile := range oracle.Exact(rng, t, op, s.size, count) {
			s.inputs[rank] = repeated(tile, length)
		}
	}
	terms := make([][]byte, s.size)
	for rank, input := range s.inputs {
		terms[rank] = input[:count*t.Size()]
	}
	for rank := 0; rank < s.size && s.PreMultiply; rank++ {
		factor := oracle.Wild(rng, t, 1)
		if s.orderMatters() && t.IsFloat() { // the terms must stay exact
			reduce.Encode(t, unsafe.Pointer(&factor[0]), -1)
		}
		s.factors = append(s.factors, factor)
		terms[rank] = oracle.Scale(t, terms[rank], factor)
	}
	return repeated(oracle.Reduce(t, op, terms), length)
}

func sum(values []int) (total int) {
	for _, value := range values {
		total += value
	}
	return total
}

// staging is a rank's buffers, inside an area that must otherwise stay as it was.
type staging struct {
	area, src, dst shoal.Buffer
	want           []byte
}

func (s *script) stage(m *member) staging {
	rank := m.Rank()
	in, out := s.inputs[rank], s.outputs[rank]
	src, dst := guardBytes, 2*guardBytes+(len(in)+15)&^15
	if s.Misaligned>>rank&1 != 0 {
		src, dst = src+1+int(s.Seed%15), dst+s.Type.Size()
	}
	if s.InPlace>>rank&1 != 0 && in != nil && out != nil && (!s.Varying || s.Collective != plan.AllToAll) {
		dst = src
		switch s.Collective {
		case plan.AllGather, plan.Gather:
			src += sum(column(s.counts, 0)[:rank]) * s.Type.Size()
		case plan.ReduceScatter, plan.Scatter:
			dst += sum(s.counts[0][:rank]) * s.Type.Size()
		}
	}
	image := bytes.Repeat([]byte{0xa5}, max(src+len(in), dst+len(out))+guardBytes)
	copy(image[src:], in)
	st := staging{area: m.place(shoal.Uint8, image), want: image}
	copy(image[dst:], out)
	if in != nil {
		st.src = st.area.Sub(src, src+len(in)).As(s.Type)
	}
	if out != nil {
		st.dst = st.area.Sub(dst, dst+len(out)).As(s.Type)
	}
	return st
}

func column(rows [][]int, index int) (values []int) {
	for _, row := range rows {
		values = append(values, row[index])
	}
	return values
}

func (s *script) layout(m *member, counts []int) shoal.Layout {
	offsets := make([]int, len(counts))
	for i := range counts {
		offsets[i] = sum(counts[:i])
	}
	if s.LayoutOnDevice && m.device != nil {
		return shoal.Layout{Counts: m.place(shoal.Int64, memory.Bytes(counts)), Offsets: m.place(shoal.Int64, memory.Bytes(offsets))}
	}
	return shoal.Layout{Counts: shoal.Slice(counts), Offsets: shoal.Slice(offsets)}
}

// prepare does all that a rank's call needs beforehand, and returns the call.
func (s *script) prepare(m *member, st staging) func(options ...shoal.Option) error {
	rank, dst, src := m.Rank(), st.dst, st.src
	var fixed []shoal.Option
	if s.Algorithm != 0 || s.Protocol != 0 {
		fixed = append(fixed, shoal.WithAlgorithm(s.Algorithm), shoal.WithProtocol(s.Protocol))
	}
	if s.PreMultiply && rank%2 == 0 {
		fixed = append(fixed, shoal.PreMultiply(shoal.Slice(s.factors[rank]).As(s.Type)))
	} else if s.PreMultiply {
		fixed = append(fixed, shoal.PreMultiply(m.place(s.Type, s.factors[rank])))
	}
	var received, sent shoal.Layout
	if s.Varying && s.Collective == plan.AllToAll {
		received, sent = s.layout(m, column(s.counts, rank)), s.layout(m, s.counts[rank])
	}
	return func(options ...shoal.Option) error {
		options = append(options, fixed...)
		switch c := s.Collective; {
		case c == plan.AllGather && s.Varying:
			return m.AllGatherV(background, dst, src, column(s.counts, 0), options...)
		case c == plan.ReduceScatter && s.Varying:
			return m.ReduceScatterV(background, dst, src, s.Op, s.counts[0], options...)
		case c == plan.AllToAll && s.Varying:
			return m.AllToAllV(background, dst, src, received, sent, options...)
		case c == plan.AllReduce:
			return m.AllReduce(background, dst, src, s.Op, options...)
		case c == plan.AllGather:
			return m.AllGather(background, dst, src, options...)
		case c == plan.ReduceScatter:
			return m.ReduceScatter(background, dst, src, s.Op, options...)
		case c == plan.Broadcast:
			return m.Broadcast(background, dst, src, s.Root, options...)
		case c == plan.Reduce:
			return m.Reduce(background, dst, src, s.Op, s.Root, options...)
		case c == plan.AllToAll:
			return m.AllToAll(background, dst, src, options...)
		case c == plan.Gather:
			return m.Gather(background, dst, src, s.Root, options...)
		default:
			return m.Scatter(background, dst, src, s.Root, options...)
		}
	}
}

func (st staging) verify(m *member) error {
	return sameBytes(m.read(st.area), st.want)
}

func sameBytes(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			from, to := i&^7, min(len(got), i&^7+16)
			return fmt.Errorf("byte %d of %d is wrong: from byte %d, got %x, want %x", i, len(got), from, got[from:to], want[from:to])
		}
	}
	return fmt.Errorf("got %d bytes, want %d", len(got), len(want))
}

// outcome is how a trial ran.
type outcome struct {
	*script
	choice shoal.Choice
	sent   [][]uint64 // by sender, then receiver
	// mostRings bounds a ring's channels.
	mostRings int
}

// attempt runs a trial, and returns the first rank's error or wrong result.
func (w *world) attempt(tr trial) (outcome, error) {
	o := outcome{script: tr.write(len(w.ranks)), sent: make([][]uint64, len(w.ranks)), mostRings: 4}
	if gpu := w.ranks[0].device; gpu != nil && gpu.Info().Vendor == driver.AMD {
		o.mostRings = 7 // one for each xGMI link
	}
	stagings, calls := make([]staging, len(w.ranks)), make([]func(...shoal.Option) error, len(w.ranks))
	for rank, m := range w.ranks {
		m.used = 0
		stagings[rank] = o.stage(m)
		calls[rank] = o.prepare(m, stagings[rank])
		o.sent[rank] = m.Stats().BytesSent
	}
	choices := make([]shoal.Choice, len(w.ranks))
	errs := w.try(func(m *member) error { return calls[m.Rank()](shoal.Explain(&choices[m.Rank()])) })
	o.choice = choices[0]
	for rank, m := range w.ranks {
		err := errs[rank]
		if err == nil {
			err = stagings[rank].verify(m)
		}
		if err != nil {
			return o, fmt.Errorf("%d ranks, %+v, as %v: rank %d: %w", len(w.ranks), tr, o.choice, rank, err)
		}
		for peer, after := range m.Stats().BytesSent {
			o.sent[rank][peer] = after - o.sent[rank][peer]
		}
	}
	return o, nil
}

func (w *world) run(t failer, tr trial) outcome {
	t.Helper()
	o, err := w.attempt(tr)
	must(t, err)
	return o
}
