// Package stack makes room on a goroutine's stack for C code that interrupts it.
package stack
