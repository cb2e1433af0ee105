package reduce

import "unsafe"

// Widen converts len(dst) elements of a 16- or 8-bit float type, exactly.
func Widen(t Type, dst []float32, src unsafe.Pointer) { widen(t, dst, src) }

// Narrow rounds src to a 16- or 8-bit float type, as a reduction's result is rounded.
func Narrow(t Type, dst unsafe.Pointer, src []float32) { narrow(t, dst, src) }
