package driverapi

import (
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
)

// AnyExists reports whether a kernel module shows one of these files.
func AnyExists(paths ...string) bool {
	return slices.ContainsFunc(paths, func(path string) bool { return unix.Access(path, unix.F_OK) == nil })
}

// ExportDmaBuf checks a range and widens it to pages, for which export returns a descriptor and an offset.
func ExportDmaBuf(d driver.Device, p driver.Ptr, bytes int,
	export func(p driver.Ptr, bytes uintptr) (fd int, offset uint64, err error),
) (driver.DmaBuf, error) {
	if !d.GPUDirect().DmaBuf {
		return driver.DmaBuf{}, driver.ErrNoDmaBuf
	}
	base, length, err := d.Allocation(p)
	if err != nil {
		return driver.DmaBuf{}, err
	}
	if bytes <= 0 || bytes > length-int(p-base) {
		return driver.DmaBuf{}, fmt.Errorf("the range of %d bytes at %#x is empty, or leaves its allocation", bytes, p)
	}
	p, bytes = driver.WholePages(p, bytes)
	fd, offset, err := export(p, uintptr(bytes))
	if err != nil {
		return driver.DmaBuf{}, fmt.Errorf("exporting %d bytes of %s as a dma-buf: %w", bytes, d.Info().Name, err)
	}
	// A child process that inherited it would keep the memory from being freed.
	unix.CloseOnExec(fd)
	return driver.DmaBuf{File: os.NewFile(uintptr(fd), "dma-buf"), Address: p, Bytes: bytes, Offset: offset}, nil
}
