package shm

import (
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	futexWait = 0
	futexWake = 1
)

// doorbell lets a rank sleep until a peer has news. While the rank is awake, ringing costs one read
// of a line that stays in the peer's cache.
type doorbell struct{ armed atomic.Uint32 }

func (d *doorbell) arm() { d.armed.Store(1) }

// wait returns at once if the doorbell has rung since arm. Every error is a reason to look again.
func (d *doorbell) wait(limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(d)), futexWait, 1, uintptr(unsafe.Pointer(&timeout)), 0, 0)
}

// disarm reports whether it falls to the caller to wake the rank.
func (d *doorbell) disarm() bool { return d.armed.Load() != 0 && d.armed.Swap(0) != 0 }

func (d *doorbell) ring() {
	if d.disarm() {
		_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(d)), futexWake, math.MaxInt32)
	}
}
