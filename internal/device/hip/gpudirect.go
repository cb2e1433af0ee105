package hip

import (
	"fmt"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
)

func (d *device) GPUDirect() driver.GPUDirect {
	frame := dl.NewFrame()
	defer frame.Release()
	s := d.system
	dmaBuf := s.systemGetInfo.Address != 0 && s.exportDmaBuf.Address != 0 &&
		int32(frame.Call(s.systemGetInfo, systemInfoDmaBuf, frame.Out(0))) == driverapi.Success && frame.Word(0) != 0
	// An adapter that pins a dma-buf makes older drivers move it to the host. So peer memory comes first, as in RCCL.
	kernel := thisKernel()
	return driver.GPUDirect{
		DmaBuf: dmaBuf, PeerMemory: kernel.peerMemory, DmaBufOnRequest: kernel.peerMemory || !kernel.sharesInPlace,
		NeedsFlush: true, NeedsFence: true,
	}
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
