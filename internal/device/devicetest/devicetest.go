// Package devicetest gives the library a test's driver in place of the machine's.
package devicetest

import (
	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/driver"
)

// UseDriver makes device.OpenDriver return d until restore is called. No communicator may be starting meanwhile.
func UseDriver(d driver.Driver) (restore func()) {
	previous := device.OpenDriver
	device.OpenDriver = func() (driver.Driver, error) { return d, nil }
	return func() { device.OpenDriver = previous }
}
