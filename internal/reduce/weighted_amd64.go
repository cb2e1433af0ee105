//go:build !purego

package reduce

import "unsafe"

// weightedSum takes whole blocks, and reports whether the level has a routine for them.
func (l level) weightedSum(t Type, dst unsafe.Pointer, terms []unsafe.Pointer, weights unsafe.Pointer, bytes int) bool {
	switch {
	case l == portable:
		return false
	case t == Float32:
		weightedSumFloat32AVX2(dst, terms, weights, bytes)
	case t == Float16:
		weightedSumFloat16AVX2(dst, terms, weights, bytes)
	default:
		weightedSumBFloat16AVX2(dst, terms, weights, bytes)
	}
	return true
}
