package test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/reduce"
)

// How a batch's tokens choose their experts.
const (
	spreadEvenly = iota
	allToOneExpert
	someDropped
	allDropped
	numRouters
)

// expertBatch is one pass through a layer of experts, with every rank's data. Each rank draws the same.
type expertBatch struct {
	shoal.ExpertConfig
	rowType shoal.Type
	wideIDs bool
	// These are by rank, then token.
	choices           [][][]int
	weights           [][][]float64
	tokens, gradients [][][]byte
	seed              uint64
}

func drawExpertConfig(rng *rand.Rand, ranks int) shoal.ExpertConfig {
	config := shoal.ExpertConfig{
		Experts: ranks * (1 + rng.IntN(12)), TopK: 1 + rng.IntN(9), MaxTokens: 1 + rng.IntN(40),
		Type:   []shoal.Type{shoal.BFloat16, shoal.Float16, shoal.Float32}[rng.IntN(3)],
		Hidden: []int{8, 72, 128, 384}[rng.IntN(4)],
	}
	config.MaxTokens = min(config.MaxTokens, defaultMemory/16/(ranks*config.TopK*config.Hidden*config.Type.Size()))
	config.MaxRows = ranks * config.MaxTokens * config.TopK // a token may name an expert twice
	return config
}

// drawExpertBatch takes each rank's number of tokens, or draws them: then some ranks are empty and some full.
func drawExpertBatch(seed uint64, config shoal.ExpertConfig, ranks, router int, counts ...int) *expertBatch {
	rng := rand.New(rand.NewPCG(seed, 21))
	b := &expertBatch{ExpertConfig: config, rowType: config.Type, seed: seed, wideIDs: rng.IntN(2) == 0}
	if config.Hidden%128 == 0 && counts == nil {
		b.rowType = []shoal.Type{config.Type, shoal.Float8E4M3, shoal.Float8E4M3FNUZ}[rng.IntN(3)]
	}
	favourite := rng.IntN(config.Experts)
	for rank := range ranks {
		count := []int{0, config.MaxTokens, 1 + rng.IntN(config.MaxTokens), 1 + rng.IntN(config.MaxTokens)}[rng.IntN(4)]
		if seed%3 == 0 { // so that the tokens travel with flags
			count = min(count, 2)
		}
		if counts != nil {
			count = counts[rank%len(counts)]
		}
		choices, weights := make([][]int, count), make([][]float64, count)
		var tokens, gradients [][]byte
		for token := range count {
			for range config.TopK {
				expert := rng.IntN(config.Experts)
				if router == allToOneExpert {
					expert = favourite
				} else if router == allDropped || router == someDropped && (token%3 == 0 || rng.IntN(3) == 0) {
					expert = -1
				}
				choices[token], weights[token] = append(choices[token], expert), append(weights[token], float64(rng.Float32()*2-0.5))
			}
			tokens, gradients = append(tokens, b.drawRow(rng)), append(gradients, b.drawRow(rng))
		}
		b.choices, b.weights = append(b.choices, choices), append(b.weights, weights)
		b.tokens, b.gradients = append(b.tokens, tokens), append(b.gradients, gradients)
	}
	return b
}

// drawRow gives some rows infinities, NaNs and denormals.
func (b *expertBatch) drawRow(rng *rand.Rand) []byte {
	if rng.IntN(8) == 0 {
		return oracle.Wild(rng, reduce.Type(b.Type), b.Hidden)
	}
	values := make([]float64, b.Hidden)
	for i := range values {
		values[i] = rng.NormFloat64()
	}
	return oracle.Rounded(reduce.Type(b.Type), values...)
}

// output is what an entry's expert makes of its row.
func (b *expertBatch) output(e oracle.Entry) []byte {
	return b.drawRow(rand.New(rand.NewPCG(b.seed, uint64(e.Rank<<40|e.Token<<8|e.Choice))))
}

// expertPass is one rank's buffers for a batch. All that are written have a guard of poison behind them.
type expertPass struct {
	*member
	experts                                  *shoal.Experts
	batch                                    *expertBatch
	dispatched                               shoal.Dispatched
	tokens, ids, weights, outputs, gradients shoal.Buffer
	combined, added, ofOutputs, ofWeights    shoal.Buffer
	written                                  []shoal.Buffer
}

const expertGuard, expertPoison = 256, 0xa5

func newExpertPass(m *member, experts *shoal.Experts, b *expertBatch) *expertPass {
	p := &expertPass{member: m, experts: experts}
	take := func(t shoal.Type, count int) shoal.Buffer { return m.take(count * t.Size()).As(t) }
	guarded := func(t shoal.Type, count int) shoal.Buffer {
		p.written = append(p.written, m.take(count*t.Size()+expertGuard))
		return p.written[len(p.written)-1].As(t).Sub(0, count)
	}
	count, rows, idType := len(b.tokens[m.Rank()]), experts.MaxRows()*b.Hidden, shoal.Int32
	if b.wideIDs {
		idType = shoal.Int64
	}
	p.tokens, p.gradients, p.outputs = take(b.Type, count*b.Hidden), take(b.Type, count*b.Hidden), take(b.Type, rows)
	p.ids, p.weights = take(idType, count*b.TopK), take(shoal.Float32, count*b.TopK)
	p.dispatched = shoal.Dispatched{
		Rows: guarded(b.rowType, rows), Counts: guarded(shoal.Int32, b.Experts/m.Size()), Routing: guarded(shoal.Int32, experts.RoutingLen()),
	}
	if b.rowType != b.Type {
		p.dispatched.Scales = guarded(shoal.Float32, rows/128)
	}
	p.combined, p.added = guarded(b.Type, count*b.Hidden), guarded(b.Type, count*b.Hidden)
	p.ofOutputs, p.ofWeights = guarded(b.Type, rows), guarded(shoal.Float32, count*b.TopK)
	p.load(b)
	return p
}

// entries returns those of the rank's rows, and how many each of its experts has.
func (p *expertPass) entries() (rows []oracle.Entry, counts []int32) {
	local := p.batch.Experts / p.Size()
	for _, entries := range oracle.Route(p.batch.Experts, p.batch.choices)[p.Rank()*local:][:local] {
		rows, counts = append(rows, entries...), append(counts, int32(len(entries)))
	}
	return rows, counts
}

// load takes a batch with the pass's shapes.
func (p *expertPass) load(b *expertBatch) {
	p.batch = b
	for _, buffer := range p.written {
		p.write(buffer, bytes.Repeat([]byte{expertPoison}, buffer.Len()))
	}
	var ids, outputs []byte
	for _, expert := range slices.Concat(b.choices[p.Rank()]...) {
		ids = append(ids, bytesOf(expert)[:p.ids.Type().Size()]...)
	}
	p.write(p.ids, ids)
	p.write(p.tokens, slices.Concat(b.tokens[p.Rank()]...))
	p.write(p.gradients, slices.Concat(b.gradients[p.Rank()]...))
	p.write(p.weights, oracle.Rounded(reduce.Float32, slices.Concat(b.weights[p.Rank()]...)...))
	if slices.Max(append(slices.Concat(slices.Concat(b.choices...)...), 0)) < b.Experts {
		rows, _ := p.entries()
		for _, entry := range rows[:min(len(rows), p.experts.MaxRows())] {
			outputs = append(outputs, b.output(entry)...)
		}
		p.write(p.outputs, outputs)
	}
}

func (p *expertPass) dispatch(options ...shoal.Option) error {
	return p.experts.Dispatch(background, p.dispatched, p.tokens, p.ids, options...)
}

func (p *expertPass) combine(options ...shoal.Option) error {
	return p.experts.Combine(background, p.combined, p.outputs, p.weights, p.dispatched.Routing, options...)
}

func (p *expertPass) backward(options ...shoal.Option) error {
	routing := p.dispatched.Routing
	return cmp.Or(p.experts.CombineGradient(background, p.ofOutputs, p.ofWeights, p.gradients, p.outputs, p.weights, routing, options...),
		p.experts.Combine(background, p.added, p.outputs, shoal.Buffer{}, routing, options...))
}

// holds checks that a buffer starts with the wanted bytes, and that the rest has not been written.
func (p *expertPass) holds(name string, buffer shoal.Buffer, want []byte) error {
	if buffer == (shoal.Buffer{}) {
		return nil
	}
	want = append(want, bytes.Repeat([]byte{expertPoison}, buffer.Len()*buffer.Type().Size()-len(want))...)
	if err := sameBytes(p.read(buffer), want); err != nil {
		return fmt.Errorf("%s of %+v as %v, seed %d: %w", name, p.batch.ExpertConfig, p.batch.rowType, p.batch.seed, err)
	}
	return nil
}

func (p *expertPass) checkGuards() error {
	for i, buffer := range p.written {
		if err := p.holds(fmt.Sprint("guard ", i), buffer.Sub(buffer.Len()-expertGuard, buffer.Len()), nil); err != nil {
			return err
		}
	}
	return nil
}

// check compares all that dispatch, combine and backward have written with the reference, bit for bit.
func (p *expertPass) check() error {
	b, t := p.batch, reduce.Type(p.batch.Type)
	var rows, scales, ofOutputs, combined, added, ofWeights []byte
	entries, counts := p.entries()
	for _, e := range entries {
		row, rowScales := b.tokens[e.Rank][e.Token], []byte(nil)
		if b.rowType != b.Type {
			row, rowScales = oracle.BlockScaled(t, reduce.Type(b.rowType), row)
		}
		rows, scales = append(rows, row...), append(scales, rowScales...)
		ofOutputs = append(ofOutputs, oracle.Weighted(t, b.gradients[e.Rank][e.Token], b.weights[e.Rank][e.Token][e.Choice])...)
	}
	for token, chosen := range b.choices[p.Rank()] {
		var outputs [][]byte
		var weights []float64
		for choice, expert := range chosen {
			dot := make([]byte, 4)
			if expert >= 0 {
				output := b.output(oracle.Entry{Rank: p.Rank(), Token: token, Choice: choice})
				outputs, weights = append(outputs, output), append(weights, b.weights[p.Rank()][token][choice])
				dot = oracle.Dot(t, b.gradients[p.Rank()][token], output)
			}
			ofWeights = append(ofWeights, dot...)
		}
		combined = append(combined, oracle.WeightedSum(t, b.Hidden, outputs, weights)...)
		added = append(added, oracle.WeightedSum(t, b.Hidden, outputs, slices.Repeat([]float64{1}, len(outputs)))...)
	}
	return cmp.Or(p.holds("counts", p.dispatched.Counts, memory.Bytes(counts)), p.holds("rows", p.dispatched.Rows, rows),
		p.holds("scales", p.dispatched.Scales, scales), p.holds("combined", p.combined, combined), p.holds("added", p.added, added),
		p.holds("outputs' gradients", p.ofOutputs, ofOutputs), p.holds("weights' gradients", p.ofWeights, ofWeights), p.checkGuards())
}

// playExperts makes a set of experts, and has two batches outstanding in it. On a GPU it must run as the named kernel.
func playExperts(m *member, seed uint64, config shoal.ExpertConfig, kernel string) error {
	experts, err := m.NewExperts(background, config)
	if err != nil {
		return err
	}
	m.used = 0
	first := newExpertPass(m, experts, drawExpertBatch(2*seed, config, m.Size(), int(seed%numRouters)))
	second := newExpertPass(m, experts, drawExpertBatch(2*seed+1, config, m.Size(), spreadEvenly))
	var choice shoal.Choice
	for _, call := range []func(...shoal.Option) error{first.dispatch, second.dispatch, second.combine, first.combine, second.backward, first.backward} {
		if err := call(shoal.Explain(&choice)); err != nil {
			return err
		}
	}
	if m.device != nil && choice.Kernel != kernel {
		err = fmt.Errorf("the calls ran as %+v, want %s", choice, kernel)
	}
	return errors.Join(err, first.check(), second.check(), experts.Close(background))
}

// playManyExperts is playExperts with drawn shapes.
func playManyExperts(m *member, rounds int, kernel string) error {
	for seed := range uint64(rounds) {
		seed += uint64(100 * m.Size())
		if err := playExperts(m, seed, drawExpertConfig(rand.New(rand.NewPCG(seed, 1)), m.Size()), kernel); err != nil {
			m.Abort() // or the other ranks would wait
			return err
		}
	}
	return nil
}

// replayExperts captures a whole pass, and replays it with a new routing each time.
func replayExperts(m *member) error {
	config := shoal.ExpertConfig{Experts: 4 * m.Size(), TopK: 3, Hidden: 64, Type: shoal.BFloat16, MaxTokens: 20}
	experts, err := m.NewExperts(background, config)
	if err != nil {
		return err
	}
	m.used = 0
	p, on := newExpertPass(m, experts, drawExpertBatch(0, config, m.Size(), spreadEvenly, 17, 0, 20)), shoal.OnStream(m.stream)
	graph, err := m.device.Capture(m.stream, func() error { return cmp.Or(p.dispatch(on), p.combine(on), p.backward(on)) })
	if err := errors.Join(err, m.Barrier(background)); err != nil {
		return err
	}
	for router := range numRouters {
		p.load(drawExpertBatch(uint64(router), config, m.Size(), router, 17, 0, 20))
		if err := cmp.Or(m.inStep(func() error { return m.device.Replay(graph, m.stream) }), p.check()); err != nil {
			return err
		}
	}
	return errors.Join(m.Barrier(background), m.device.DestroyGraph(graph), experts.Close(background))
}
