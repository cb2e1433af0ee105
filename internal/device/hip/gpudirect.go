package hip

import (
	"fmt"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
)

// The place depends on the kernel, and on whose RDMA drivers it has.
var peerMemoryModules = []string{
	"/sys/kernel/mm/memory_peers/amdkfd/version",
	"/sys/kernel/memory_peers/amdkfd/version",
	"/sys/memory_peers/amdkfd/version",
}

func (d *device) GPUDirect() driver.GPUDirect {
	frame := dl.NewFrame()
	defer frame.Release()
	s := d.system
	dmaBuf := s.systemGetInfo.Address != 0 && s.exportDmaBuf.Address != 0 &&
		int32(frame.Call(s.systemGetInfo, systemInfoDmaBuf, frame.Out(0))) == driverapi.Success && frame.Word(0) != 0
	return driver.GPUDirect{DmaBuf: dmaBuf, PeerMemory: driverapi.AnyExists(peerMemoryModules...), NeedsFlush: true}
}

func (d *device) ExportDmaBuf(p driver.Ptr, bytes int) (driver.DmaBuf, error) {
	return driverapi.ExportDmaBuf(d, p, bytes, func(p driver.Ptr, bytes uintptr) (int, uint64, error) {
		frame := dl.NewFrame()
		defer frame.Release()
		export := d.system.exportDmaBuf
		if status := int32(frame.Call(export, p, bytes, frame.Out(0), frame.Out(1))); status != driverapi.Success {
			return 0, 0, fmt.Errorf("%s: HSA status %#x", export.Name, status)
		}
		return int(frame.Word(0)), uint64(frame.Word(1)), nil
	})
}
