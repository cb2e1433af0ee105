package driverapi

import (
	"fmt"
	"unsafe"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/dl"
)

func (d *Device) Alloc(bytes int) (driver.Ptr, error) { return d.AllocWith(d.api.MemAlloc, bytes) }

// AllocWith is Alloc through a function of the vendor's own, which may take flags after the length.
func (d *Device) AllocWith(fn dl.Func, bytes int, flags ...uintptr) (driver.Ptr, error) {
	if bytes <= 0 {
		return 0, fmt.Errorf("cannot allocate %d bytes of device memory: ask for at least one", bytes)
	}
	p, err := d.Create(fn, append([]uintptr{uintptr(bytes)}, flags...)...)
	if err != nil {
		return 0, fmt.Errorf("allocating %d bytes on %s: %w", bytes, d.info.Name, err)
	}
	return p, nil
}

func (d *Device) Free(p driver.Ptr) error { return d.manage(d.api.MemFree, p) }

func (d *Device) Pin(memory []byte) (driver.Ptr, error) { return d.PinWith(memory, 0) }

// PinWith is Pin with further flags of the vendor's own.
func (d *Device) PinWith(memory []byte, flags uintptr) (driver.Ptr, error) {
	c := d.BindRelaxed()
	host := c.Pin(memory)
	c.Do(d.api.MemHostRegister, host, uintptr(len(memory)), HostRegisterPortable|HostRegisterDeviceMap|flags)
	if c.Err != nil {
		return 0, c.Finish()
	}
	p := c.Get(d.api.MemHostGetDevicePointer, host, 0)
	if c.Err != nil {
		c.Undo(d.api.MemHostUnregister, host)
	}
	return p, c.Finish()
}

func (d *Device) Unpin(memory []byte) error {
	return d.manage(d.api.MemHostUnregister, uintptr(unsafe.Pointer(unsafe.SliceData(memory))))
}

func (d *Device) Upload(dst driver.Ptr, src []byte, stream driver.Stream) error {
	c := d.BindRelaxed()
	d.transfer(&c, d.api.MemcpyHtoDAsync, dst, c.Pin(src), len(src), stream)
	return c.Finish()
}

func (d *Device) Download(dst []byte, src driver.Ptr, stream driver.Stream) error {
	c := d.BindRelaxed()
	d.transfer(&c, d.api.MemcpyDtoHAsync, c.Pin(dst), src, len(dst), stream)
	return c.Finish()
}

func (d *Device) Zero(dst driver.Ptr, bytes int, stream driver.Stream) error {
	c := d.BindRelaxed()
	d.transfer(&c, d.api.MemsetD8Async, dst, 0, bytes, stream)
	return c.Finish()
}

// transfer drains the stream first. A copy that waited behind a spinning kernel could hold a copy
// engine or the driver's staging buffer, which the rank that the kernel waits for may need.
func (d *Device) transfer(c *Caller, fn dl.Func, dst, src uintptr, bytes int, stream driver.Stream) {
	d.synchronize(c, stream)
	if bytes != 0 {
		c.Do(fn, dst, src, uintptr(bytes), stream)
		d.synchronize(c, stream)
	}
}
