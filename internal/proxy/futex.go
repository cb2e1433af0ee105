package proxy

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const futexWait, futexWake = 128, 129 // within the process

// futex is a flag that one thread can wait for. Unlike the Go runtime's timers, it keeps limits below a millisecond.
type futex struct{ word atomic.Uint32 }

// raise reports whether the flag was down.
func (f *futex) raise() bool {
	if f.word.Load() != 0 || f.word.Swap(1) != 0 {
		return false
	}
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(f)), futexWake, 1)
	return true
}

// lower reports whether the flag was up.
func (f *futex) lower() bool { return f.word.Swap(0) != 0 }

// wait may return early.
func (f *futex) wait(limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(f)), futexWait, 0, uintptr(unsafe.Pointer(&timeout)), 0, 0)
}
