package cuda

import (
	"fmt"
	"sync"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
)

// device is a GPU's primary context.
type device struct {
	*driverapi.Device
	*driverapi.Sharing
	api             *api
	system          *system
	handle, context uintptr
	ordinal         int
	overlaps        bool     // launches
	mappable        sync.Map // by base
}

// AllocScratch needs no special memory: peers reach a GPU's memory through its second-level cache.
func (d *device) AllocScratch(bytes int) (driver.Ptr, error) { return d.Alloc(bytes) }

func (d *device) Allocation(p driver.Ptr) (base driver.Ptr, bytes int, err error) {
	c := d.BindRelaxed()
	// The range alone would not do: pinned host memory has one too.
	c.Tolerate(errorInvalidValue, d.api.pointerGetAttribute, c.Out(0), pointerMemoryType, p)
	if c.Err == nil && c.Word(0) != memoryTypeDevice {
		c.Err = fmt.Errorf("address %#x is not device memory", p)
	}
	base = c.Get(d.api.MemGetAddressRange, c.Out(1), p)
	bytes = int(c.Word(1))
	return base, bytes, c.Finish()
}

func (d *device) Copy(dst, src driver.Ptr, bytes int, stream driver.Stream) error {
	if bytes == 0 {
		return nil
	}
	return d.QueueCopy(d.api.memcpyAsync, dst, src, uintptr(bytes), stream)
}

func (d *device) LinkTo(peer driver.UUID) (driver.Link, error) {
	if peer == d.Info().UUID {
		return driver.Link{Known: true, Reachable: true, WholeLines: true}, nil
	}
	for _, id := range d.system.visible {
		if id.uuid != peer {
			continue
		}
		link := driver.Link{Known: true}
		c := d.api.Begin()
		if link.Reachable = c.Get(d.api.deviceCanAccessPeer, d.handle, id.handle) != 0; link.Reachable {
			// NVLink carries all atomic operations and PCIe does not, which tells them apart.
			link.WholeLines = c.Get(d.api.deviceGetP2PAttribute, p2pNativeAtomicSupported, d.handle, id.handle) != 0
		}
		return link, c.Finish()
	}
	// CUDA answers no questions about a hidden device, yet maps its memory if there is a path.
	// Map fails if there is none.
	return driver.Link{Reachable: true}, nil
}

func (d *device) EnablePeer(peer driver.Device) error {
	other, isCUDA := peer.(*device)
	if !isCUDA {
		return fmt.Errorf("%s cannot use the memory of another driver's device", d.Info().Name)
	}
	if other == d {
		return nil
	}
	c := d.BindRelaxed()
	c.Tolerate(errorPeerAlreadyEnabled, d.api.ctxEnablePeerAccess, other.context, 0)
	return c.Finish()
}
