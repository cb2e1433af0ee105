package poll

import (
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/memory"
)

// Spinner fills the time between two polls of one goroutine.
type Spinner struct {
	// Crowded says that others need the processor.
	Crowded bool
	spins   uint
}

// Rest seldom involves the Go scheduler unless it must: that wakes other threads, and parks one that is locked.
func (s *Spinner) Rest() {
	switch s.spins++; {
	case s.Crowded || s.spins%4096 == 0:
		runtime.Gosched()
	case s.spins%64 == 0:
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	default:
		memory.Pause(1)
	}
}
