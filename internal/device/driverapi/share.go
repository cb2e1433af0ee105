package driverapi

import (
	"fmt"

	"github.com/shoal/shoal/internal/device/driver"
)

// NotShareable gives Share's error for a reason.
func NotShareable(reason string) error { return fmt.Errorf("%w: %s", driver.ErrNotShareable, reason) }

func (d *Device) Share(driver.Ptr, int) (driver.Handle, error) {
	return driver.Handle{}, NotShareable("this driver shares nothing yet")
}

func (d *Device) Map(driver.Handle) (driver.Mapping, error) {
	return driver.Mapping{}, NotShareable("this driver shares nothing yet")
}

func (d *Device) Reaches(driver.Ptr, int) bool { return false }

func (d *Device) AllocMappable(bytes int) (driver.Ptr, error) { return d.Alloc(bytes) }
