package cuda

import (
	"fmt"
	"unsafe"

	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/engine/gpu/driver"
)

func (d *device) Alloc(bytes int) (driver.Ptr, error) {
	if bytes <= 0 {
		return 0, fmt.Errorf("cannot allocate %d bytes of device memory: ask for at least one", bytes)
	}
	p, err := d.create(d.api.memAlloc, uintptr(bytes))
	if err != nil {
		return 0, fmt.Errorf("allocating %d bytes on %s: %w", bytes, d.info.Name, err)
	}
	return p, nil
}

func (d *device) AllocScratch(bytes int) (driver.Ptr, error) { return d.Alloc(bytes) }

func (d *device) Free(p driver.Ptr) error { return d.manage(d.api.memFree, p) }

func (d *device) Allocation(p driver.Ptr) (base driver.Ptr, bytes int, err error) {
	c := d.bindRelaxed()
	// The range alone would not do: pinned host memory has one too.
	c.tolerate(errorInvalidValue, d.api.pointerGetAttribute, c.Out(0), pointerMemoryType, p)
	if c.err == nil && c.Word(0) != memoryTypeDevice {
		c.err = fmt.Errorf("address %#x is not device memory", p)
	}
	base = c.get(d.api.memGetAddressRange, c.Out(1), p)
	bytes = int(c.Word(1))
	return base, bytes, c.finish()
}

func (d *device) Pin(memory []byte) (driver.Ptr, error) {
	c := d.bindRelaxed()
	host := c.Pin(memory)
	c.do(d.api.memHostRegister, host, uintptr(len(memory)), hostRegisterPortable|hostRegisterDeviceMap)
	if c.err != nil {
		return 0, c.finish()
	}
	p := c.get(d.api.memHostGetDevicePointer, host, 0)
	if c.err != nil {
		c.undo(d.api.memHostUnregister, host)
	}
	return p, c.finish()
}

func (d *device) Unpin(memory []byte) error {
	return d.manage(d.api.memHostUnregister, uintptr(unsafe.Pointer(unsafe.SliceData(memory))))
}

func (d *device) Export(base driver.Ptr) (driver.IPCHandle, error) {
	var handle driver.IPCHandle
	c := d.bindRelaxed()
	c.do(d.api.ipcGetMemHandle, c.Pin(handle[:]), base)
	return handle, c.finish()
}

// Import leaves the counting to CUDA.
func (d *device) Import(handle driver.IPCHandle) (driver.Ptr, error) {
	c := d.bindRelaxed()
	result := c.Out(0)
	if c.err == nil {
		c.err = d.api.check(d.api.ipcOpenMemHandle, d.api.openIPC(result, ipcHandle{handle}, ipcLazyEnablePeerAccess))
	}
	p := c.Word(0)
	return p, c.finish()
}

func (d *device) Unimport(base driver.Ptr) error { return d.manage(d.api.ipcCloseMemHandle, base) }

func (d *device) Upload(dst driver.Ptr, src []byte, stream driver.Stream) error {
	c := d.bindRelaxed()
	c.transfer(d.api.memcpyHtoDAsync, dst, c.Pin(src), len(src), stream)
	return c.finish()
}

func (d *device) Download(dst []byte, src driver.Ptr, stream driver.Stream) error {
	c := d.bindRelaxed()
	c.transfer(d.api.memcpyDtoHAsync, c.Pin(dst), src, len(dst), stream)
	return c.finish()
}

func (d *device) Zero(dst driver.Ptr, bytes int, stream driver.Stream) error {
	c := d.bindRelaxed()
	c.transfer(d.api.memsetD8Async, dst, 0, bytes, stream)
	return c.finish()
}

// transfer drains the stream first. A copy that waited behind a spinning kernel could hold a copy
// engine or the driver's staging buffer, which the rank that the kernel waits for may need.
func (c *caller) transfer(fn dl.Func, dst, src uintptr, bytes int, stream driver.Stream) {
	c.do(c.api.streamSynchronize, stream)
	if bytes != 0 {
		c.do(fn, dst, src, uintptr(bytes), stream)
		c.do(c.api.streamSynchronize, stream)
	}
}

func (d *device) Copy(dst, src driver.Ptr, bytes int, stream driver.Stream) error {
	if bytes == 0 {
		return nil
	}
	return d.queue(d.api.memcpyAsync, dst, src, uintptr(bytes), stream)
}
