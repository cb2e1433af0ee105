package driverapi

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/shoal/shoal/internal/device/driver"
)

// Kind says how memory was allocated, which decides who can use it.
type Kind int

// The kinds of memory.
const (
	Unknown  Kind = iota // no kernel can use it
	Common               // pinned or managed: all devices can
	Ordinary             // cudaMalloc's
	Virtual              // one segment of VMM memory
	Private              // a pool's, or other memory that only its own device is sure to reach
)

// Region is the allocation or segment that holds an address. A Common one has only its kind.
type Region struct {
	Kind  Kind
	Owner int // an ordinal
	Base  driver.Ptr
	Bytes int
	// Accessible says that the device that asked may read and write a Virtual region.
	Accessible bool
}

// Vendor is the part of sharing that differs between vendors.
type Vendor interface {
	// Inspect leaves no error in the caller for an address that the runtime does not know.
	Inspect(c *Caller, p driver.Ptr) Region
	HasPathTo(c *Caller, ordinal int) bool
	// ShareVirtual fills in a handle's Segments and Files.
	ShareVirtual(c *Caller, segments []Region) (driver.Handle, error)
	// MapVirtual maps all of a handle's segments, and ignores its Offset.
	MapVirtual(handle driver.Handle) (driver.Mapping, error)
}

// Sharing is the Share, Map and Reaches of one of a driver's devices.
type Sharing struct {
	device  *Device
	vendor  Vendor
	driver  driver.Driver
	ordinal int
}

// NewSharing takes the device's ordinal in the driver.
func NewSharing(device *Device, vendor Vendor, parent driver.Driver, ordinal int) *Sharing {
	return &Sharing{device: device, vendor: vendor, driver: parent, ordinal: ordinal}
}

// NotShareable gives Share's error for a reason.
func NotShareable(format string, arguments ...any) error {
	return fmt.Errorf("%w: %w", driver.ErrNotShareable, fmt.Errorf(format, arguments...))
}

// regions returns those under a range, or nil if it is empty or leaves its allocation. Only VMM memory has several.
func (s *Sharing) regions(c *Caller, p driver.Ptr, bytes int) (all []Region) {
	end := p + uintptr(bytes)
	if bytes <= 0 || end < p {
		return nil
	}
	for p < end {
		r := s.vendor.Inspect(c, p)
		if r.Kind == Common && len(all) == 0 && s.vendor.Inspect(c, end-1).Kind == Common {
			return []Region{r}
		}
		if p-r.Base >= uintptr(r.Bytes) || len(all) > 0 && (r.Kind != Virtual || all[0].Kind != Virtual) {
			return nil
		}
		all, p = append(all, r), r.Base+uintptr(r.Bytes)
	}
	return all
}

func (s *Sharing) Reaches(p driver.Ptr, bytes int) bool {
	c := s.device.BindRelaxed()
	regions := s.regions(&c, p, bytes)
	reaches := len(regions) > 0
	for _, r := range regions {
		switch r.Kind {
		case Ordinary:
			reaches = r.Owner == s.ordinal || s.vendor.HasPathTo(&c, r.Owner)
		case Virtual:
			reaches = reaches && r.Accessible
		case Private:
			reaches = r.Owner == s.ordinal
		}
	}
	return c.Finish() == nil && reaches
}

// ipcName is the content of Handle.IPC. Runtimes refuse a handle in the process that made it, so it has the address too.
type ipcName struct {
	Handle  IPCHandle
	Process [16]byte
	Base    uint64
}

// thisProcess is random because process IDs repeat between containers. Go's own generator would not do: processes
// that were forked before they loaded Go give it the same seed.
var thisProcess = [16]byte([]byte(rand.Text()))

func (s *Sharing) Share(p driver.Ptr, bytes int) (driver.Handle, error) {
	c := s.device.BindRelaxed()
	regions := s.regions(&c, p, bytes)
	h, err := s.share(&c, regions)
	if failure := c.Finish(); failure != nil {
		h.Close()
		err = NotShareable("%w", failure)
	}
	if err != nil {
		return driver.Handle{}, err
	}
	h.Offset = int(p - regions[0].Base)
	return h, nil
}

func (s *Sharing) share(c *Caller, regions []Region) (h driver.Handle, err error) {
	if len(regions) == 0 {
		return h, NotShareable("the range is empty, is not device memory, or leaves its allocation")
	}
	for _, r := range regions {
		switch {
		case r.Kind == Common:
			return h, NotShareable("it is host or managed memory")
		case r.Owner != s.ordinal:
			return h, NotShareable("it belongs to GPU %d, and not to GPU %d", r.Owner, s.ordinal)
		case r.Kind == Private:
			return h, NotShareable("it comes from a pool, or the driver has no IPC handle for it")
		}
	}
	if len(regions) > driver.MaxSegments {
		return h, NotShareable("the range has %d segments, and the limit is %d", len(regions), driver.MaxSegments)
	}
	if regions[0].Kind == Virtual {
		return s.vendor.ShareVirtual(c, regions)
	}
	name := ipcName{Process: thisProcess, Base: uint64(regions[0].Base)}
	c.Do(c.api.IPCGetMemHandle, c.Pin(name.Handle.Reserved[:]), regions[0].Base)
	h.IPC, err = binary.Append(nil, binary.LittleEndian, &name)
	return h, err
}

func (s *Sharing) Map(h driver.Handle) (driver.Mapping, error) {
	if err := h.Check(); err != nil {
		return driver.Mapping{}, err
	}
	open := s.mapOrdinary
	if len(h.Segments) > 0 {
		open = s.vendor.MapVirtual
	}
	m, err := open(h)
	if err != nil {
		return driver.Mapping{}, err
	}
	// The runtime counts, so a second call would take away somebody else's mapping.
	var unmapped atomic.Bool
	address := m.Address + uintptr(h.Offset)
	return driver.Mapping{Address: address, UnmapWaits: m.UnmapWaits, Unmap: func() error {
		if unmapped.Swap(true) {
			return fmt.Errorf("%#x was unmapped twice", address)
		}
		return m.Unmap()
	}}, nil
}

func (s *Sharing) mapOrdinary(h driver.Handle) (driver.Mapping, error) {
	var name ipcName
	if used, err := binary.Decode(h.IPC, binary.LittleEndian, &name); err != nil || used != len(h.IPC) {
		return driver.Mapping{}, errors.New("a memory handle is damaged, or comes from another version of Shoal")
	}
	if name.Process == thisProcess {
		return driver.Mapping{Address: uintptr(name.Base), Unmap: func() error { return nil }}, s.enableOwner(uintptr(name.Base))
	}
	base, err := s.device.openIPC(name.Handle)
	unmap := func() error { return s.device.manage(s.device.api.IPCCloseMemHandle, base) }
	return driver.Mapping{Address: base, UnmapWaits: true, Unmap: unmap}, err
}

// enableOwner is EnablePeer for the device that holds an allocation.
func (s *Sharing) enableOwner(base driver.Ptr) error {
	c := s.device.BindRelaxed()
	r := s.vendor.Inspect(&c, base)
	if err := c.Finish(); err != nil {
		return err
	}
	if r.Kind != Ordinary || r.Base != base {
		return errors.New("the memory of a handle has been freed")
	}
	self, selfErr := s.driver.Open(s.ordinal)
	owner, ownerErr := s.driver.Open(r.Owner)
	if err := errors.Join(selfErr, ownerErr); err != nil {
		return err
	}
	return self.EnablePeer(owner)
}

// openIPC leaves it to the runtime to count the mappings of one allocation.
func (d *Device) openIPC(handle IPCHandle) (driver.Ptr, error) {
	c := d.BindRelaxed()
	result := c.Out(0)
	if c.Err == nil {
		c.Err = d.api.Check(d.api.IPCOpenMemHandle, d.api.openIPC(result, handle, IPCLazyEnablePeerAccess))
	}
	p := c.Word(0)
	return p, c.Finish()
}
