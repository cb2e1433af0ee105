package main

import (
	"math"
	"math/rand/v2"
	"slices"
)

// The model predicts a byte from the embeddings of those before it, through one hidden layer.
const (
	vocabulary   = 256
	contextBytes = 8
	embedding    = 12
	features     = contextBytes * embedding
	hidden       = 96
)

// parameters are the weights, or their gradient. They share one slice, so one all-reduce moves them all.
type parameters struct {
	all            []float32
	embeddings     []float32
	hidden, output layer
}

type layer struct{ weights, biases []float32 }

func newParameters() *parameters {
	p := &parameters{all: make([]float32, vocabulary*embedding+(features+1)*hidden+(hidden+1)*vocabulary)}
	rest := p.all
	take := func(n int) (part []float32) {
		part, rest = rest[:n], rest[n:]
		return part
	}
	p.embeddings = take(vocabulary * embedding)
	p.hidden = layer{take(features * hidden), take(hidden)}
	p.output = layer{take(hidden * vocabulary), take(vocabulary)}
	return p
}

func randomParameters(random *rand.Rand) *parameters {
	p := newParameters()
	for i := range p.all {
		p.all[i] = 0.1 * float32(random.NormFloat64())
	}
	return p
}

func (p *parameters) embed(b byte) []float32 { return p.embeddings[int(b)*embedding:][:embedding] }

type activations struct {
	features      [features]float32
	hidden        [hidden]float32
	probabilities [vocabulary]float32
}

func (p *parameters) predict(context []byte) (a activations) {
	for i, b := range context {
		copy(a.features[i*embedding:], p.embed(b))
	}
	p.hidden.forward(a.hidden[:], a.features[:])
	for i, x := range a.hidden {
		a.hidden[i] = float32(math.Tanh(float64(x)))
	}
	p.output.forward(a.probabilities[:], a.hidden[:])
	softmax(a.probabilities[:])
	return a
}

// backpropagate returns an example's cross-entropy and adds its gradient, both times share.
func (p *parameters) backpropagate(gradient *parameters, context []byte, next byte, share float32) float32 {
	a := p.predict(context)
	var slopes activations
	addScaled(slopes.probabilities[:], a.probabilities[:], share)
	slopes.probabilities[next] -= share
	p.output.backward(gradient.output, slopes.hidden[:], slopes.probabilities[:], a.hidden[:])
	for i, y := range a.hidden {
		slopes.hidden[i] *= 1 - y*y
	}
	p.hidden.backward(gradient.hidden, slopes.features[:], slopes.hidden[:], a.features[:])
	for i, b := range context {
		addScaled(gradient.embed(b), slopes.features[i*embedding:], 1)
	}
	return -share * float32(math.Log(float64(a.probabilities[next])))
}

// continueText returns the start and length more bytes, drawn from the model.
func (p *parameters) continueText(start []byte, length int, random *rand.Rand) []byte {
	text := slices.Clone(start)
	for range length {
		a := p.predict(text[len(text)-contextBytes:])
		next := 0
		for left := random.Float32() - a.probabilities[0]; left > 0 && next < vocabulary-1; left -= a.probabilities[next] {
			next++
		}
		text = append(text, byte(next))
	}
	return text
}

func (l layer) row(i, width int) []float32 { return l.weights[i*width:][:width] }

func (l layer) forward(out, in []float32) {
	for i := range out {
		sum := l.biases[i]
		for j, weight := range l.row(i, len(in)) {
			sum += weight * in[j]
		}
		out[i] = sum
	}
}

func (l layer) backward(gradient layer, inSlopes, outSlopes, in []float32) {
	for i, slope := range outSlopes {
		gradient.biases[i] += slope
		addScaled(gradient.row(i, len(in)), in, slope)
		addScaled(inSlopes, l.row(i, len(in)), slope)
	}
}

func addScaled(dst, src []float32, factor float32) {
	for i, x := range src[:len(dst)] {
		dst[i] += factor * x
	}
}

func softmax(values []float32) {
	top, total := slices.Max(values), float32(0)
	for i, x := range values {
		values[i] = float32(math.Exp(float64(x - top)))
		total += values[i]
	}
	for i := range values {
		values[i] /= total
	}
}
