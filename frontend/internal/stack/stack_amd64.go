package stack

// Grow makes the goroutine's stack 8 MiB, a thread's usual size, without touching the new part.
func Grow()
