package cuda

import (
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
)

// From Hopper on, a kernel that has seen the host's flag also sees what an adapter wrote before it.
const orderedCapability = 9

var peerMemoryModules = []string{
	"/sys/module/nvidia_peermem/version",
	"/sys/kernel/mm/memory_peers/nv_mem/version",
	"/sys/kernel/mm/memory_peers/nv_mem_nc/version",
}

func (d *device) GPUDirect() driver.GPUDirect {
	c := d.api.Begin()
	direct := driver.GPUDirect{
		DmaBuf:     d.supports(&c, attributeDmaBuf),
		PeerMemory: d.supports(&c, attributeRDMA) && driverapi.AnyExists(peerMemoryModules...),
		OnC2C:      d.supports(&c, attributeHostPageTables), // only such a GPU walks them
	}
	// On C2C, the flag can overtake data that comes over PCIe.
	direct.NeedsFlush = direct.OnC2C || c.Get(d.api.deviceGetAttribute, attributeCapabilityMajor, d.handle) < orderedCapability
	if c.Finish() != nil {
		return driver.GPUDirect{}
	}
	return direct
}

func (d *device) ExportDmaBuf(p driver.Ptr, bytes int) (driver.DmaBuf, error) {
	return driverapi.ExportDmaBuf(d, p, bytes, func(p driver.Ptr, bytes uintptr) (int, uint64, error) {
		const flags = 0
		fd, err := d.Create(d.api.memGetRangeHandle, p, bytes, rangeHandleDmaBuf, flags)
		return int(fd), 0, err
	})
}
