package driverapi

import (
	"fmt"
	"sync"

	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/driver"
)

// BlockThreads matches the launch bounds in platform.cuh.
const BlockThreads = 512

// Device is most of a driver.Device.
type Device struct {
	// SynchronizeBesideCapture is optional. It takes over when a runtime refuses to wait for a stream because of a capture.
	SynchronizeBesideCapture func(driver.Stream) error

	api       *API
	context   uintptr
	info      driver.Info
	toolchain Toolchain

	loading sync.Mutex
	modules map[codecache.Key]uintptr
	// images keeps the code of the modules for HIP, which does not copy it.
	images [][]byte
}

// NewDevice takes the value that API.SetCurrent does.
func NewDevice(api *API, context uintptr, info driver.Info, toolchain Toolchain) *Device {
	return &Device{api: api, context: context, info: info, toolchain: toolchain, modules: map[codecache.Key]uintptr{}}
}

func (d *Device) Info() driver.Info { return d.info }

// Opened holds a driver's devices, each opened once.
type Opened struct {
	mutex   sync.Mutex
	devices map[int]driver.Device
}

// Get returns one of count devices, and calls open for it until that has succeeded.
func (o *Opened) Get(vendor driver.Vendor, ordinal, count int, open func(ordinal int) (driver.Device, error)) (driver.Device, error) {
	if ordinal < 0 || ordinal >= count {
		return nil, fmt.Errorf("there is no GPU %d: choose one from 0 to %d, or change %s", ordinal, count-1, vendor.VisibleDevices())
	}
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if d, found := o.devices[ordinal]; found {
		return d, nil
	}
	d, err := open(ordinal)
	if err != nil {
		return nil, fmt.Errorf("GPU %d: %w", ordinal, err)
	}
	if o.devices == nil {
		o.devices = map[int]driver.Device{}
	}
	o.devices[ordinal] = d
	return d, nil
}
