package bench

import (
	"math"
	"unsafe"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/quant"
	"github.com/shoal/shoal/internal/reduce"
)

// Loss checks compressed calls. Their inputs are Gaussian, and an element is wrong if it breaks the error bound.
type Loss struct {
	Format quant.Format
	Squares
}

// Squares holds the sums of the squares of the errors, and of the exact results.
type Squares struct{ Errors, Results float64 }

// Relative returns the relative L2 error.
func (s Squares) Relative() float64 {
	if s.Results == 0 {
		return 0
	}
	return math.Sqrt(s.Errors / s.Results)
}

// gaussianLimit clips the inputs, and so bounds the largest magnitude in any block.
const gaussianLimit = 4

// gaussian returns a rank's input at a position, which the type holds exactly.
func (g generator) gaussian(rank, position int) float64 {
	uniform := float64(g.random(rank, position)>>11)/(1<<52) - 1
	var element uint64
	reduce.Encode(g.Type, unsafe.Pointer(&element), max(-gaussianLimit, min(gaussianLimit, math.Sqrt2*math.Erfinv(uniform))))
	return reduce.Decode(g.Type, unsafe.Pointer(&element))
}

// gaussianSum returns a reduction's result at a position, and what it would be for the inputs' magnitudes.
func (g generator) gaussianSum(position int) (result, magnitude float64) {
	for rank := range g.Ranks {
		x := g.gaussian(rank, position)
		result, magnitude = result+x, magnitude+math.Abs(x)
	}
	if g.Op == reduce.Avg {
		return result / float64(g.Ranks), magnitude / float64(g.Ranks)
	}
	return result, magnitude
}

// compare is countWrong for a compressed call. The magnitudes are nil unless it reduces.
func (l *Loss) compare(w Workload, got, tile []byte, magnitudes []float64) (wrong int) {
	terms, roundings, size := 1, 1.0, w.Type.Size()
	if w.Collective.Reduces() && w.Op == reduce.Sum {
		terms = w.Ranks
	}
	if w.Collective == plan.AllReduce {
		roundings = 2
	}
	// Both the result and the tile have been rounded to the type.
	lastPlace := map[reduce.Type]float64{reduce.Float32: 0x1p-23, reduce.Float16: 0x1p-10, reduce.BFloat16: 0x1p-7}[w.Type]
	exact, bounds := make([]float64, len(tile)/size), make([]float64, len(tile)/size)
	for i := range exact {
		exact[i] = reduce.Decode(w.Type, unsafe.Pointer(&tile[i*size]))
		magnitude := math.Abs(exact[i])
		if magnitudes != nil {
			magnitude = magnitudes[i]
		}
		bounds[i] = roundings * l.Format.Bound(magnitude, float64(terms*gaussianLimit), terms)
		bounds[i] += lastPlace * (math.Abs(exact[i]) + bounds[i])
	}
	for at, i := 0, 0; at < len(got); at, i = at+size, i+1 {
		if i == len(exact) {
			i = 0
		}
		miss := math.Abs(reduce.Decode(w.Type, unsafe.Pointer(&got[at])) - exact[i])
		if !(miss <= bounds[i]) {
			wrong++
		}
		if miss < math.Inf(1) {
			l.Errors, l.Results = l.Errors+miss*miss, l.Results+exact[i]*exact[i]
		}
	}
	return wrong
}
