package emulator

import "github.com/shoal/shoal/internal/device/driver"

// Vacate implements driver.Vacater. A kernel that then uses the memory faults.
func (d *device) Vacate(p driver.Ptr) (vacant bool, err error) {
	return true, d.emulator.locked(func() error {
		a, err := d.own(p)
		if err == nil {
			zero(a.memory)
			d.emulator.machine.assign(p, len(a.memory), ownerNobody)
		}
		return err
	})
}

// Refill implements driver.Vacater.
func (d *device) Refill(p driver.Ptr) error {
	return d.emulator.locked(func() error {
		a, err := d.own(p)
		if err == nil {
			d.emulator.route(a)
		}
		return err
	})
}
