//go:build !amd64 || race

package memory

import "sync/atomic"

// StoreRelease stores a flag after all earlier accesses.
func StoreRelease(flag *uint64, value uint64) { atomic.StoreUint64(flag, value) }
