package test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/reduce"
)

// normTrial is one AllReduceRMSNorm, checked against the oracle.
type normTrial struct {
	reduce.Norm
	Rows      int
	Residual  bool
	Algorithm shoal.Algorithm
	Protocol  shoal.Protocol
	// Seed also decides, for each rank, which results replace which inputs, and whether its buffers are aligned.
	Seed uint64
}

const givenScale = 0.02

var normTypes = []reduce.Type{reduce.BFloat16, reduce.Float16, reduce.Float32}

// drawOptions completes a trial that has its rows and its route.
func (tr normTrial) drawOptions(rng *rand.Rand) normTrial {
	return tr.drawOptionsWith(rng, reduce.Scaling(max(0, rng.IntN(6)-2)))
}

// drawOptionsWith scales by rows where groups would not divide them.
func (tr normTrial) drawOptionsWith(rng *rand.Rand, scaling reduce.Scaling) normTrial {
	tr.Seed, tr.Residual, tr.OffsetWeight, tr.Epsilon = rng.Uint64(), rng.IntN(4) != 0, rng.IntN(2) == 0, 1e-6
	tr.Out, tr.Scaling = tr.Type, scaling
	if tr.Group = 8 << rng.IntN(5); tr.Scaling == reduce.GroupScale && tr.Hidden%tr.Group != 0 {
		tr.Scaling = reduce.RowScale
	}
	if tr.Scaling != reduce.NoScale {
		tr.Out = []reduce.Type{reduce.Float8E4M3, reduce.Float8E4M3FNUZ}[rng.IntN(2)]
	}
	return tr
}

type normScript struct {
	normTrial
	inputs                                 [][]byte
	residual, weight, sums, normed, scales []byte
}

// write draws only a few rows, since the oracle is slow. Their number is a prime, so no chunk is a multiple of it.
func (tr normTrial) write(size int) *normScript {
	rng, s, rows := rand.New(rand.NewPCG(tr.Seed, 0)), &normScript{normTrial: tr}, min(tr.Rows, 13)
	if tr.Hidden > 2048 {
		rows = min(rows, 3)
	}
	for range size {
		s.inputs = append(s.inputs, oracle.Activations(rng, tr.Type, rows, tr.Hidden))
		if rng.IntN(size) > 0 { // or hardly a row of many ranks would be finite
			s.inputs[len(s.inputs)-1] = oracle.Exact(rng, tr.Type, reduce.Sum, 1, rows*tr.Hidden)[0]
		}
	}
	s.residual, s.weight = oracle.Activations(rng, tr.Type, rows, tr.Hidden), oracle.Activations(rng, tr.Type, 1, tr.Hidden)
	terms := s.inputs[:size:size]
	if tr.Residual {
		terms = append(terms, s.residual)
	}
	s.sums = oracle.Reduce(tr.Type, reduce.Sum, terms)
	s.normed, s.scales = oracle.Normalise(tr.Norm, s.sums, s.weight, givenScale)
	all := []*[]byte{&s.residual, &s.sums, &s.normed, &s.scales}
	for rank := range s.inputs {
		all = append(all, &s.inputs[rank])
	}
	for _, data := range all {
		*data = repeated(*data, len(*data)/max(rows, 1)*tr.Rows)
	}
	return s
}

// area lays buffers out between guards, and knows what all of it should hold after a call.
type area struct {
	before, after []byte
	skew          int
}

// add returns the offset of room that holds the data.
func (a *area) add(data []byte, length int) int {
	at := (len(a.before)+guardBytes)&^15 + a.skew
	a.before = append(a.before, bytes.Repeat([]byte{poison}, at+length+guardBytes-len(a.before))...)
	copy(a.before[at:], data)
	a.after = append(a.after, a.before[len(a.after):]...)
	return at
}

// stage places a rank's buffers, and returns its call.
func (s *normScript) stage(m *member) (staging, func(...shoal.Option) error) {
	rng, a, length := rand.New(rand.NewPCG(s.Seed, uint64(1+m.Rank()))), &area{}, len(s.sums)
	scales := a.add(memory.Bytes([]float32{givenScale}), max(4, len(s.scales)))
	if rng.IntN(5) == 0 {
		a.skew = 1 + rng.IntN(15)
	}
	src, residual, weight := a.add(s.inputs[m.Rank()], length), a.add(s.residual, length), a.add(s.weight, len(s.weight))
	places := []int{src, residual, a.add(nil, length), a.add(nil, length)}
	rng.Shuffle(len(places), func(i, j int) { places[i], places[j] = places[j], places[i] })
	sums, out := places[0], places[1]
	if s.Scaling != reduce.NoScale {
		out = a.add(nil, len(s.normed))
	}
	copy(a.after[sums:], s.sums)
	copy(a.after[out:], s.normed)
	copy(a.after[scales:], s.scales)

	st := staging{area: m.place(shoal.Uint8, a.before), want: a.after}
	cut := func(at, length int, t reduce.Type) shoal.Buffer { return st.area.Sub(at, at+length).As(shoal.Type(t)) }
	st.src, st.dst = cut(src, length, s.Type), cut(out, len(s.normed), s.Out)
	norm := shoal.RMSNorm{
		NewResidual: cut(sums, length, s.Type), Weight: cut(weight, len(s.weight), s.Type), Epsilon: s.Epsilon, OffsetWeight: s.OffsetWeight,
	}
	if s.Residual {
		norm.Residual = cut(residual, length, s.Type)
	}
	if s.Scaling == reduce.GivenScale {
		norm.Scale = cut(scales, 4, reduce.Float32)
	} else if s.Scaling != reduce.NoScale {
		norm.Scales = cut(scales, len(s.scales), reduce.Float32)
	}
	if s.Scaling == reduce.GroupScale {
		norm.Group = s.Group
	}
	return st, func(options ...shoal.Option) error {
		return m.AllReduceRMSNorm(background, st.dst, st.src, norm, append(options, shoal.WithAlgorithm(s.Algorithm), shoal.WithProtocol(s.Protocol))...)
	}
}

// biasTrial is one AllReduceWithBias. Each rank has a bias of its own.
type biasTrial struct{ trial }

func (tr biasTrial) stage(m *member, s *script) (staging, func(...shoal.Option) error) {
	t, op, own := reduce.Type(tr.Type), reduce.Op(tr.Op), *s
	if op == reduce.Avg {
		op = reduce.Sum
	}
	length, tile := len(s.outputs[0]), oracle.Wild(rand.New(rand.NewPCG(tr.Seed, uint64(m.Rank()))), t, min(tr.Count, period))
	own.outputs = make([][]byte, s.size)
	own.outputs[m.Rank()] = repeated(oracle.Reduce(t, op, [][]byte{s.outputs[0][:len(tile)], tile}), length)
	st, bias := own.stage(m), m.place(tr.Type, repeated(tile, length))
	return st, func(options ...shoal.Option) error {
		options = append(options, shoal.WithAlgorithm(tr.Algorithm), shoal.WithProtocol(tr.Protocol))
		return m.AllReduceWithBias(background, st.dst, st.src, bias, tr.Op, options...)
	}
}

// epilogueTrial is a normTrial or a biasTrial.
type epilogueTrial interface {
	// stager does the work that ranks share.
	stager(size int) stager
}

type stager func(m *member) (staging, func(...shoal.Option) error)

func (tr normTrial) stager(size int) stager { return tr.write(size).stage }

func (tr biasTrial) stager(size int) stager {
	s := tr.write(size)
	return func(m *member) (staging, func(...shoal.Option) error) { return tr.stage(m, s) }
}

// tryEpilogue makes one rank's call, and returns its kernel.
func (m *member) tryEpilogue(tr epilogueTrial, stage stager) (kernel string, err error) {
	var choice shoal.Choice
	m.used = 0
	st, call := stage(m)
	if err := errors.Join(call(shoal.Explain(&choice)), st.verify(m)); err != nil {
		return "", fmt.Errorf("%d ranks, %+v, as %+v: %w", m.Size(), tr, choice, err)
	}
	return choice.Kernel, nil
}

// runEpilogue checks one call on all ranks, and returns its kernel.
func (w *world) runEpilogue(t failer, tr epilogueTrial) (kernel string) {
	t.Helper()
	stage, once := tr.stager(len(w.ranks)), new(sync.Once)
	w.each(t, func(m *member) error {
		ran, err := m.tryEpilogue(tr, stage)
		once.Do(func() { kernel = ran })
		return err
	})
	return kernel
}
