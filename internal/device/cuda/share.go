package cuda

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/memory"
)

// pointer holds the attributes that inspecting lists. Those of an unknown address are zero.
type pointer struct{ memoryType, managed, deviceAddress, ordinal, pool, ipcCapable uintptr }

var inspecting = [...]uint32{
	pointerMemoryType, pointerIsManaged, pointerDevicePointer, pointerDeviceOrdinal, pointerPool, pointerIsIPCCapable,
}

func (d *device) attributes(c *driverapi.Caller, p driver.Ptr) pointer {
	var results [len(inspecting)]uintptr
	for i := range results {
		results[i] = c.Out(i)
	}
	c.Do(d.api.pointerGetAttributes, uintptr(len(results)),
		c.StageAside(memory.Bytes(inspecting[:])), c.Stage(memory.Bytes(results[:])), p)
	return pointer{c.Word(0), c.Word(1), c.Word(2), c.Word(3), c.Word(4), c.Word(5)}
}

// Inspect implements driverapi.Vendor.
func (d *device) Inspect(c *driverapi.Caller, p driver.Ptr) driverapi.Region {
	a := d.attributes(c, p)
	if a.managed != 0 || a.memoryType == memoryTypeHost && a.deviceAddress == p {
		return driverapi.Region{Kind: driverapi.Common}
	}
	// For VMM memory this gives the segment, where the range attributes give the whole reservation.
	if a.memoryType != memoryTypeDevice || !c.Try(d.api.MemGetAddressRange, c.Out(0), c.Out(1), p) {
		return driverapi.Region{}
	}
	r := driverapi.Region{Kind: driverapi.Private, Owner: int(int32(a.ordinal)), Base: c.Word(0), Bytes: int(c.Word(1))}
	switch {
	case a.pool != 0:
	case a.ipcCapable != 0:
		r.Kind = driverapi.Ordinary
	case c.Try(d.api.memRetainHandle, c.Out(0), p):
		c.Undo(d.api.memRelease, c.Word(0))
		r.Kind = driverapi.Virtual
		r.Accessible = c.Try(d.api.memGetAccess, c.Out(0), c.Stage(memory.Bytes([]location{onDevice(d.ordinal)})), r.Base) &&
			c.Word(0) == accessReadWrite
	}
	return r
}

// HasPathTo implements driverapi.Vendor.
func (d *device) HasPathTo(c *driverapi.Caller, ordinal int) bool {
	return uint(ordinal) < uint(len(d.system.visible)) &&
		c.Get(d.api.deviceCanAccessPeer, d.handle, d.system.visible[ordinal].handle) != 0
}

// ShareVirtual implements driverapi.Vendor.
func (d *device) ShareVirtual(c *driverapi.Caller, segments []driverapi.Region) (h driver.Handle, err error) {
	for _, segment := range segments {
		file := d.export(c, segment.Base)
		if file == nil {
			h.Close()
			return driver.Handle{}, driverapi.NotShareable("it was not created with CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR")
		}
		h.Segments, h.Files = append(h.Segments, segment.Bytes), append(h.Files, file)
	}
	return h, nil
}

// export returns nil for a segment without descriptors, and after a failure.
func (d *device) export(c *driverapi.Caller, segment driver.Ptr) *os.File {
	handle := c.Get(d.api.memRetainHandle, segment)
	if c.Err != nil {
		return nil
	}
	defer c.Undo(d.api.memRelease, handle)
	properties := make([]allocationProperties, 1)
	c.Do(d.api.memGetProperties, c.Pin(memory.Bytes(properties)), handle)
	if properties[0].handleTypes&handleTypeDescriptor == 0 {
		return nil
	}
	descriptor := c.Get(d.api.memExport, handle, handleTypeDescriptor, 0)
	if c.Err != nil {
		return nil
	}
	// A child process that inherited it would keep the memory from being freed.
	unix.CloseOnExec(int(descriptor))
	return os.NewFile(descriptor, "GPU memory")
}

// MapVirtual implements driverapi.Vendor.
func (d *device) MapVirtual(h driver.Handle) (driver.Mapping, error) {
	c := d.BindRelaxed()
	v := d.assemble(&c, h.Segments, func(i int) uintptr {
		return c.Get(d.api.memImport, h.Files[i].Fd(), handleTypeDescriptor)
	})
	runtime.KeepAlive(h.Files)
	return driver.Mapping{Address: v.base, Unmap: func() error {
		c := d.BindRelaxed()
		d.dismantle(&c, v)
		return c.Finish()
	}}, c.Finish()
}
