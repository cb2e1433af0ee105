package memory

import "unsafe"

// PrefetchForWrite asks for sole ownership of the cache lines of a range, without waiting for it.
//
//go:noescape
func PrefetchForWrite(start unsafe.Pointer, bytes int)

// Prefetch asks for copies of the cache lines of a range, without waiting for them.
//
//go:noescape
func Prefetch(start unsafe.Pointer, bytes int)

// Pause spins for a positive number of short rests, touching no memory.
func Pause(rests int)
