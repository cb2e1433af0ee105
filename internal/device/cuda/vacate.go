package cuda

import (
	"fmt"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/memory"
)

// Vacate implements driver.Vacater.
func (d *device) Vacate(p driver.Ptr) (vacant bool, err error) {
	found, isMappable := d.mappable.Load(p)
	if !isMappable {
		return false, nil
	}
	m, c := found.(mappable), d.BindRelaxed()
	d.unmapSegments(&c, m.segments)
	m.segments = nil
	d.mappable.Store(p, m)
	return true, c.Finish()
}

// Refill implements driver.Vacater.
func (d *device) Refill(p driver.Ptr) error {
	found, _ := d.mappable.Load(p)
	m, c := found.(mappable), d.BindRelaxed()
	wanted := c.Pin(memory.Bytes([]allocationProperties{{kind: allocationPinned, location: onDevice(d.ordinal)}}))
	d.mapSegments(&c, &m.virtualRange, []int{m.bytes}, func(int) uintptr { return c.Get(d.api.memCreate, uintptr(m.bytes), wanted, 0) })
	d.mappable.Store(p, m)
	if err := c.Finish(); err != nil {
		return fmt.Errorf("allocating %d bytes on %s: %w", m.bytes, d.Info().Name, err)
	}
	return nil
}
