//go:build !purego

package reduce

// There is no AVX-512 set, because sums of neighbours take wider vectors no fewer shuffles.
var avx2Rows = [NumTypes]rowRoutines{
	Float32:  {squaresFloat32AVX2, peakFloat32AVX2, normaliseFloat32AVX2, quantiseFloat32AVX2},
	Float16:  {squaresFloat16AVX2, peakFloat16AVX2, normaliseFloat16AVX2, quantiseFloat16AVX2},
	BFloat16: {squaresBFloat16AVX2, peakBFloat16AVX2, normaliseBFloat16AVX2, quantiseBFloat16AVX2},
}

func (l level) rowRoutines(t, out Type) rowRoutines {
	if l == portable {
		return portableRowRoutines(t, out)
	}
	routines := avx2Rows[t]
	if out.IsFNUZ() {
		routines.quantise = portableRowRoutines(t, out).quantise
	}
	return routines
}
