//go:build !amd64

package memory

import "unsafe"

// PrefetchForWrite is a hint that only amd64 takes.
func PrefetchForWrite(unsafe.Pointer, int) {}

// Prefetch does nothing here.
func Prefetch(unsafe.Pointer, int) {}

// Pause does nothing here.
func Pause(int) {}
