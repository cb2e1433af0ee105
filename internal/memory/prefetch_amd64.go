package memory

import "unsafe"

// PrefetchForWrite asks for sole ownership of the cache lines of a range, without waiting for it.
//
//go:noescape
func PrefetchForWrite(start unsafe.Pointer, bytes int)
