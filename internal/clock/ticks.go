//go:build amd64 || arm64

package clock

// Ticks reads the processor's own counter, without waiting for earlier instructions.
func Ticks() uint64
