package gpu

import (
	"fmt"
	"time"

	"github.com/shoal/shoal/internal/config"
	drivers "github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
)

// Device is a GPU with Shoal's kernels loaded.
type Device struct {
	driver.Device
	kernels   *kernels.Set
	compiling driver.Options
}

// Open prepares a GPU. It involves no other rank.
func Open(ordinal int, cfg *config.Config) (*Device, error) {
	start, log := time.Now(), cfg.Logger().With("device", ordinal)
	d, err := drivers.OpenDriver()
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
	opened := time.Now()
	compiling := driver.Options{Compiler: cfg.NVRTC, CacheDir: cfg.CacheDir, Log: log}
	set, err := kernels.Load(device, compiling)
	if err != nil {
		return nil, err
	}
	log.Info(fmt.Sprintf("GPU %d is ready: driver and context %.3f s, kernels %.3f s", ordinal, opened.Sub(start).Seconds(), time.Since(opened).Seconds()))
	return &Device{device, set, compiling}, nil
}

// Probe returns the kernel with which connections are tested.
func (d *Device) Probe() driver.Kernel { return d.kernels.Probe }
