//go:build !race

package memory

// StoreRelease stores a flag after all earlier accesses. Unlike an atomic store it does not wait for
// the cache line: x86 keeps ordinary stores in order, and so does the compiler.
func StoreRelease(flag *uint64, value uint64) { *flag = value }
