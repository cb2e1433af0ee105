package hip

import (
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/memory"
)

// VMM memory stays within its process. hipMemMap queues on the default stream, where it can wait for a kernel that
// waits for the mapping. And releases differ, in ways that their version numbers do not show, in whether
// hipMemRetainAllocationHandle counts a reference and in whether a descriptor is passed by value.
var errVirtual = driverapi.NotShareable("it is VMM memory, which HIP cannot map safely beside running kernels: use hipMalloc")

// AllocMappable is Alloc: see errVirtual.
func (d *device) AllocMappable(bytes int) (driver.Ptr, error) { return d.Alloc(bytes) }

// ShareVirtual implements driverapi.Vendor.
func (d *device) ShareVirtual(*driverapi.Caller, []driverapi.Region) (driver.Handle, error) {
	return driver.Handle{}, errVirtual
}

// MapVirtual implements driverapi.Vendor.
func (d *device) MapVirtual(driver.Handle) (driver.Mapping, error) {
	return driver.Mapping{}, errVirtual
}

// Inspect implements driverapi.Vendor.
func (d *device) Inspect(c *driverapi.Caller, p driver.Ptr) driverapi.Region {
	if !c.Try(d.system.pointerGetAttributes, c.Out(0), p) {
		return driverapi.Region{}
	}
	kind, owner := int32(c.Word(0)), int32(c.Word(0)>>32) // the first two fields
	if kind == memoryTypeHost || kind == memoryTypeManaged {
		return driverapi.Region{Kind: driverapi.Common}
	}
	if kind != memoryTypeDevice || !c.Try(d.system.MemGetAddressRange, c.Out(0), c.Out(1), p) {
		return driverapi.Region{}
	}
	r := driverapi.Region{Kind: driverapi.Ordinary, Owner: int(owner), Base: c.Word(0), Bytes: int(c.Word(1))}
	// ROCm 6 and the first releases of 7 cannot say. Their pools hand out whole ordinary allocations, or VMM memory.
	if c.Try(d.system.pointerGetAttribute, c.Out(0), pointerPool, p) && c.Word(0) != 0 {
		r.Kind = driverapi.Private
		return r
	}
	// Only this tells VMM memory from other memory, on which hipMemRetainAllocationHandle would crash.
	mine := d.access(c, int32(d.ordinal), p)
	if mine != unanswered || d.access(c, owner, p) != unanswered {
		r.Kind, r.Accessible = driverapi.Virtual, mine == accessReadWrite
	}
	return r
}

const unanswered = ^uintptr(0)

// access has an answer only for VMM memory whose access has been set for the device.
func (d *device) access(c *driverapi.Caller, ordinal int32, p driver.Ptr) uintptr {
	location := [...]int32{locationDevice, ordinal}
	// ROCm 6.0 succeeds for any memory, but writes nothing.
	if !c.Try(d.system.memGetAccess, c.In(0, unanswered), c.Stage(memory.Bytes(location[:])), p) {
		return unanswered
	}
	return c.Word(0)
}

// HasPathTo implements driverapi.Vendor.
func (d *device) HasPathTo(c *driverapi.Caller, ordinal int) bool {
	return c.Get(d.system.deviceCanAccessPeer, d.ordinal, uintptr(ordinal)) != 0
}
