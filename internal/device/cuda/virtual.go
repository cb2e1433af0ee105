package cuda

import (
	"fmt"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/memory"
)

// location is CUmemLocation.
type location struct{ kind, ordinal int32 }

func onDevice(ordinal int) location { return location{locationDevice, int32(ordinal)} }

// allocationProperties is CUmemAllocationProp.
type allocationProperties struct {
	kind, handleTypes uint32
	location          location
	_                 uintptr
	_, rdmaCapable    uint8
	_                 [6]byte
}

// access is CUmemAccessDesc.
type access struct {
	location location
	flags    uint32
}

// virtualRange is a reservation of addresses, and the segments that are mapped into it.
type virtualRange struct {
	base     driver.Ptr
	bytes    int
	segments []segment
}

type segment struct{ handle, base, bytes uintptr }

// assemble maps segments side by side for this device. It takes over their handles, and leaves nothing after a failure.
func (d *device) assemble(c *driverapi.Caller, lengths []int, handleOf func(i int) uintptr) (v virtualRange) {
	for _, length := range lengths {
		v.bytes += length
	}
	const anyAlignment, anywhere, flags = 0, 0, 0
	if v.base = c.Get(d.api.memAddressReserve, uintptr(v.bytes), anyAlignment, anywhere, flags); c.Err != nil {
		return virtualRange{}
	}
	if d.mapSegments(c, &v, lengths, handleOf); c.Err != nil {
		d.dismantle(c, v)
		return virtualRange{}
	}
	return v
}

// mapSegments fills a range that has none, and leaves it so after a failure.
func (d *device) mapSegments(c *driverapi.Caller, v *virtualRange, lengths []int, handleOf func(i int) uintptr) {
	const offset, flags = 0, 0
	next := v.base
	for i, length := range lengths {
		s := segment{handleOf(i), next, uintptr(length)}
		if c.Err != nil {
			break
		}
		if c.Do(d.api.memMap, s.base, s.bytes, offset, s.handle, flags); c.Err != nil {
			c.Undo(d.api.memRelease, s.handle)
			break
		}
		v.segments, next = append(v.segments, s), next+s.bytes
	}
	if c.Do(d.api.memSetAccess, v.base, uintptr(v.bytes), stageAccess(c, d.ordinal), 1); c.Err != nil {
		d.unmapSegments(c, v.segments)
		v.segments = nil
	}
}

func stageAccess(c *driverapi.Caller, ordinal int) uintptr {
	return c.Stage(memory.Bytes([]access{{onDevice(ordinal), accessReadWrite}}))
}

func (d *device) unmapSegments(c *driverapi.Caller, segments []segment) {
	for _, s := range segments {
		c.Undo(d.api.memUnmap, s.base, s.bytes)
		c.Undo(d.api.memRelease, s.handle)
	}
}

func (d *device) dismantle(c *driverapi.Caller, v virtualRange) {
	d.unmapSegments(c, v.segments)
	c.Undo(d.api.memAddressFree, v.base, uintptr(v.bytes))
}

// mappable is an allocation of AllocMappable.
type mappable struct {
	virtualRange
	// companion is ordinary memory, whose cuMemFree waits for running kernels. cuMemUnmap does not wait, and
	// cuCtxSynchronize would spoil a graph capture on any thread.
	companion driver.Ptr
}

func (d *device) supports(c *driverapi.Caller, attribute uintptr) bool {
	return c.Try(d.api.deviceGetAttribute, c.Out(0), attribute, d.handle) && c.Word(0) != 0
}

func (d *device) AllocMappable(bytes int) (driver.Ptr, error) {
	c := d.BindRelaxed()
	if bytes <= 0 || !d.supports(&c, attributeVirtualMemory) || !d.supports(&c, attributeDescriptors) {
		_ = c.Finish() // Alloc meets the same failure
		return d.Alloc(bytes)
	}
	properties := []allocationProperties{{kind: allocationPinned, handleTypes: handleTypeDescriptor, location: onDevice(d.ordinal)}}
	if d.supports(&c, attributeRDMAWithVirtualMemory) {
		properties[0].rdmaCapable = 1
	}
	wanted := c.Pin(memory.Bytes(properties))
	granule := max(1, c.Get(d.api.memGetGranularity, wanted, granularityMinimum))
	rounded := (uintptr(bytes) + granule - 1) / granule * granule
	v := d.assemble(&c, []int{int(rounded)}, func(int) uintptr { return c.Get(d.api.memCreate, rounded, wanted, 0) })
	for ordinal, peer := range d.system.visible {
		// A PCIe device takes only eight peers. Reaches tells which have been left out.
		if ordinal != d.ordinal && c.Get(d.api.deviceCanAccessPeer, peer.handle, d.handle) != 0 {
			c.Try(d.api.memSetAccess, v.base, rounded, stageAccess(&c, ordinal), 1)
		}
	}
	companion := c.Get(d.api.MemAlloc, 1)
	if c.Err != nil && v.base != 0 {
		d.dismantle(&c, v)
	}
	if err := c.Finish(); err != nil {
		return 0, fmt.Errorf("allocating %d bytes on %s: %w", bytes, d.Info().Name, err)
	}
	d.mappable.Store(v.base, mappable{v, companion})
	return v.base, nil
}

func (d *device) Free(p driver.Ptr) error {
	found, isMappable := d.mappable.LoadAndDelete(p)
	if !isMappable {
		return d.Device.Free(p)
	}
	m := found.(mappable)
	c := d.BindRelaxed()
	c.Do(d.api.MemFree, m.companion)
	d.dismantle(&c, m.virtualRange)
	return c.Finish()
}
