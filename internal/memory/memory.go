// Package memory maps memory outside the Go heap, which peers and devices may read and write.
package memory

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// NewShared returns a file of zeros that has no name, so it vanishes with its last user and takes no
// room in /dev/shm.
func NewShared(bytes int) (*os.File, error) {
	fd, err := unix.MemfdCreate("shoal", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, explain("create shared memory", bytes, err)
	}
	file := os.NewFile(uintptr(fd), "shared memory")
	if err := file.Truncate(int64(bytes)); err != nil {
		return nil, errors.Join(explain("size shared memory", bytes, err), file.Close())
	}
	return file, nil
}

// CheckFits refuses more than the machine has. Shared memory is taken page by page, so the lack would
// otherwise show only when the kernel kills a process.
func CheckFits(bytes int) error {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) == nil && (bytes < 0 || uint64(bytes) > (info.Totalram+info.Totalswap)*uint64(info.Unit)) {
		return explain("allocate shared memory", bytes, unix.ENOMEM)
	}
	return nil
}

// MapShared maps the start of a file. The mapping outlives the file's descriptor.
func MapShared(file *os.File, bytes int) ([]byte, error) {
	mapped, err := unix.Mmap(int(file.Fd()), 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return mapped, explain("map shared memory", bytes, err)
}

// MapPrivate returns page-aligned zeros.
func MapPrivate(bytes int) ([]byte, error) {
	mapped, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	return mapped, explain("map memory", bytes, err)
}

// Unmap undoes MapShared or MapPrivate.
func Unmap(mapped []byte) error { return unix.Munmap(mapped) }

// At views the memory at an offset as a T, which must hold no Go pointer.
func At[T any](mapped []byte, offset int) *T {
	var zero T
	_ = mapped[offset+int(unsafe.Sizeof(zero))-1]
	return (*T)(unsafe.Pointer(&mapped[offset]))
}

// Pointer turns an address inside a mapping into a pointer. The collector neither moves nor frees it.
func Pointer(address uintptr) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(&address)) }

// Bytes views values as their bytes.
func Bytes[T any](values []T) []byte {
	var zero T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(zero)))
}

func explain(action string, bytes int, err error) error {
	if err == nil {
		return nil
	}
	advice := ""
	switch {
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE):
		advice = "; close unused communicators or raise ulimit -n"
	case errors.Is(err, unix.ENOMEM), errors.Is(err, unix.EFBIG), errors.Is(err, unix.ENOSPC):
		advice = "; free memory, or raise the limits (ulimit -v, ulimit -f, the container's)"
	}
	return fmt.Errorf("cannot %s of %d bytes: %w%s", action, bytes, err, advice)
}
