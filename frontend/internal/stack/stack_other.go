//go:build !amd64

package stack

// Grow does nothing where Go stores below the stack pointer, since no room makes an interruption safe there.
func Grow() {}
