package main

import "math"

// adam is the optimizer of that name, with its usual constants.
type adam struct {
	rate          float64
	mean, squares []float64
	steps         float64
}

func newAdam(parameters int, rate float64) *adam {
	return &adam{rate: rate, mean: make([]float64, parameters), squares: make([]float64, parameters)}
}

func (a *adam) step(weights, gradient []float32) {
	const meanDecay, squaresDecay, epsilon = 0.9, 0.999, 1e-8
	a.steps++
	rate := a.rate * math.Sqrt(1-math.Pow(squaresDecay, a.steps)) / (1 - math.Pow(meanDecay, a.steps))
	for i := range weights {
		slope := float64(gradient[i])
		a.mean[i] = meanDecay*a.mean[i] + (1-meanDecay)*slope
		a.squares[i] = squaresDecay*a.squares[i] + (1-squaresDecay)*slope*slope
		weights[i] -= float32(rate * a.mean[i] / (math.Sqrt(a.squares[i]) + epsilon))
	}
}
