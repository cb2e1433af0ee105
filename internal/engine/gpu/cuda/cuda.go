// Package cuda drives NVIDIA GPUs through libcuda and NVRTC, both loaded at run time.
package cuda

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/engine/gpu/codecache"
	"github.com/shoal/shoal/internal/engine/gpu/driver"
)

const (
	oldestCUDA       = 12
	oldestCapability = 8
	// blockThreads matches the launch bounds in platform.cuh.
	blockThreads = 512
)

// Open loads and initialises the NVIDIA driver. Every call gives the same result.
func Open() (driver.Driver, error) { return openOnce() }

var openOnce = sync.OnceValues(func() (driver.Driver, error) { return open("libcuda.so.1") })

// system is the driver and the devices that it shows.
type system struct {
	api        *api
	generation int // the latest major version of CUDA that the driver runs
	visible    []identity

	mutex  sync.Mutex
	opened map[int]*device
}

type identity struct {
	handle uintptr
	uuid   driver.UUID
}

func open(library string) (driver.Driver, error) {
	a, err := loadAPI(library)
	if err != nil {
		return nil, err
	}
	s := &system{api: a, opened: map[int]*device{}}
	c := a.begin()
	c.do(a.init, 0)
	s.generation = int(c.get(a.driverGetVersion)) / 1000
	s.visible = make([]identity, c.get(a.deviceGetCount))
	for ordinal := range s.visible {
		id := &s.visible[ordinal]
		id.handle = c.get(a.deviceGet, uintptr(ordinal))
		c.do(a.deviceGetUUID, c.Pin(id.uuid[:]), id.handle)
	}
	switch err := c.finish(); {
	case err != nil:
		return nil, err
	case s.generation < oldestCUDA:
		return nil, fmt.Errorf("the NVIDIA driver is for CUDA %d: %s", s.generation, adviceNewerDriver)
	case len(s.visible) == 0:
		return nil, fmt.Errorf("%w: %s", ErrNoDevice, adviceNoDevice)
	}
	return s, nil
}

func (s *system) Count() (int, error) { return len(s.visible), nil }

func (s *system) Current() (int, error) {
	c := s.api.begin()
	if c.get(s.api.ctxGetCurrent) == 0 {
		return 0, c.finish()
	}
	handle := c.get(s.api.ctxGetDevice)
	return max(0, slices.IndexFunc(s.visible, func(id identity) bool { return id.handle == handle })), c.finish()
}

// MemoryAt uses the plural query, which needs no context and takes ordinary host memory without an error.
func (s *system) MemoryAt(address uintptr) driver.Memory {
	frame := dl.NewFrame()
	defer frame.Release()
	code := frame.Call(s.api.pointerGetAttributes, 1, frame.In(1, pointerMemoryType), frame.In(2, frame.Out(0)), address)
	switch {
	case int32(code) != success || frame.Word(0) == 0:
		return driver.Ordinary
	case frame.Word(0) == memoryTypeHost:
		return driver.Pinned
	}
	return driver.OnDevice
}

func (s *system) Open(ordinal int) (driver.Device, error) {
	if ordinal < 0 || ordinal >= len(s.visible) {
		return nil, fmt.Errorf("there is no GPU %d: choose one from 0 to %d, or change CUDA_VISIBLE_DEVICES",
			ordinal, len(s.visible)-1)
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if d, found := s.opened[ordinal]; found {
		return d, nil
	}
	d, err := s.openDevice(s.visible[ordinal])
	if err != nil {
		return nil, fmt.Errorf("GPU %d: %w", ordinal, err)
	}
	s.opened[ordinal] = d
	return d, nil
}

// device is a GPU's primary context.
type device struct {
	api     *api
	system  *system
	handle  uintptr
	context uintptr
	info    driver.Info

	loading sync.Mutex
	modules map[codecache.Key]uintptr
}

func (s *system) openDevice(id identity) (*device, error) {
	d := &device{api: s.api, system: s, handle: id.handle, modules: map[codecache.Key]uintptr{}}
	c := s.api.begin()
	name := make([]byte, 256)
	c.do(s.api.deviceGetName, c.Pin(name), uintptr(len(name)), id.handle)
	busID := make([]byte, 32)
	c.do(s.api.deviceGetPCIBusID, c.Pin(busID), uintptr(len(busID)), id.handle)
	// Drivers before CUDA 12.3 cannot say. Taking turns is right in either case.
	c.tolerate(errorInvalidValue, s.api.deviceGetAttribute, c.Out(0), attributeMPSEnabled, id.handle)
	underMPS := c.Word(0) != 0
	major := c.get(s.api.deviceGetAttribute, attributeCapabilityMajor, id.handle)
	minor := c.get(s.api.deviceGetAttribute, attributeCapabilityMinor, id.handle)
	d.info = driver.Info{
		Name:       unix.ByteSliceToString(name),
		UUID:       id.uuid,
		Target:     fmt.Sprintf("sm_%d%d", major, minor),
		Processors: int(c.get(s.api.deviceGetAttribute, attributeMultiprocessorCount, id.handle)),
		Threads:    blockThreads,
		BusID:      strings.ToLower(unix.ByteSliceToString(busID)),
		TimeSliced: !underMPS,
	}
	if c.err == nil && major < oldestCapability {
		c.err = fmt.Errorf("%s has compute capability %d.%d: use a GPU with %d.0 or later (Ampere and newer), or host memory",
			d.info.Name, major, minor, oldestCapability)
	}
	d.context = c.get(s.api.primaryCtxRetain, id.handle)
	return d, c.finish()
}

func (d *device) Info() driver.Info { return d.info }

func (d *device) LinkTo(peer driver.UUID) (driver.Link, error) {
	if peer == d.info.UUID {
		return driver.Link{Reachable: true, WholeLines: true}, nil
	}
	for _, id := range d.system.visible {
		if id.uuid != peer {
			continue
		}
		var link driver.Link
		c := d.api.begin()
		if link.Reachable = c.get(d.api.deviceCanAccessPeer, d.handle, id.handle) != 0; link.Reachable {
			// NVLink carries all atomic operations and PCIe does not, which tells them apart.
			link.WholeLines = c.get(d.api.deviceGetP2PAttribute, p2pNativeAtomicSupported, d.handle, id.handle) != 0
		}
		return link, c.finish()
	}
	// CUDA answers no questions about a hidden device, yet imports its memory if there is a path.
	// Import fails if there is none.
	return driver.Link{Reachable: true}, nil
}

func (d *device) EnablePeer(peer driver.Device) error {
	other, isCUDA := peer.(*device)
	if !isCUDA {
		return fmt.Errorf("%s cannot use the memory of another driver's device", d.info.Name)
	}
	if other == d {
		return nil
	}
	c := d.bindRelaxed()
	c.tolerate(errorPeerAlreadyEnabled, d.api.ctxEnablePeerAccess, other.context, 0)
	return c.finish()
}
