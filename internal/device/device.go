// Package device finds the driver of this machine's GPUs. Its subpackages hold the interface that a vendor's runtime
// must have, the drivers, the cache of compiled kernels and the emulator.
package device

import (
	"sync/atomic"

	"github.com/shoal/shoal/internal/device/driver"
)

var substitute atomic.Pointer[driver.Driver]

// OpenDriver returns the driver of this machine's GPUs, whichever vendor made them.
func OpenDriver() (driver.Driver, error) {
	if d := substitute.Load(); d != nil {
		return *d, nil
	}
	return detected()
}

// UseDriver makes OpenDriver return d until restore is called. Tests pass the emulator.
func UseDriver(d driver.Driver) (restore func()) {
	previous := substitute.Swap(&d)
	return func() { substitute.Store(previous) }
}
