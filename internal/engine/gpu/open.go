package gpu

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/engine/gpu/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
)

var (
	substitute atomic.Pointer[driver.Driver]
	// opened holds this process's driver.Device for each driver.UUID.
	opened sync.Map
)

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

// Device is a GPU with Shoal's kernels loaded.
type Device struct {
	driver.Device
	kernels   *kernels.Set
	compiling driver.Options
}

// Open prepares a GPU. It involves no other rank.
func Open(ordinal int, cfg *config.Config) (*Device, error) {
	d, err := OpenDriver()
	if err != nil {
		return nil, err
	}
	count, err := d.Count()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= count {
		return nil, fmt.Errorf("there is no GPU %d: this process sees %d; pass a number below that, or change %s",
			ordinal, count, d.Vendor().VisibleDevices())
	}
	device, err := d.Open(ordinal)
	if err != nil {
		return nil, err
	}
	compiling := driver.Options{Compiler: cfg.NVRTC, CacheDir: cfg.CacheDir}
	set, err := kernels.Load(device, compiling)
	if err != nil {
		return nil, err
	}
	opened.Store(device.Info().UUID, device)
	return &Device{device, set, compiling}, nil
}
