package emulator

import (
	"encoding/binary"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
)

func (d *device) GPUDirect() driver.GPUDirect { return d.emulator.options.GPUDirect }

// ExportDmaBuf gives a file that holds the address of its offset zero, so that a network can check what it is given.
// The offset is never zero, so a caller who drops it finds out.
func (d *device) ExportDmaBuf(p driver.Ptr, bytes int) (driver.DmaBuf, error) {
	return driverapi.ExportDmaBuf(d, p, bytes, func(p driver.Ptr, _ uintptr) (int, uint64, error) {
		const offset = guardBytes
		fd, err := memoryFile(binary.NativeEndian.AppendUint64(nil, uint64(p-offset)))
		return fd, offset, err
	})
}
