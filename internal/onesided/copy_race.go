//go:build race

package onesided

import "unsafe"

// copyToWindow hides from the race detector, which cannot see the signals and collectives that order a window's accesses.
//
//go:norace
func copyToWindow(dst, src unsafe.Pointer, bytes, _ int) {
	to, from := unsafe.Slice((*byte)(dst), bytes), unsafe.Slice((*byte)(src), bytes)
	for i := 0; i < bytes; i++ { //nolint:staticcheck // the built-in copy is always watched
		to[i] = from[i]
	}
}
