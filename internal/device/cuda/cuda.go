// Package cuda drives NVIDIA GPUs through libcuda and NVRTC, both loaded at run time.
package cuda

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/memory"
)

const (
	oldestCUDA       = 12
	oldestCapability = 8
)

// Open loads and initialises the NVIDIA driver. Every call gives the same result.
func Open() (driver.Driver, error) { return openOnce() }

var openOnce = sync.OnceValues(func() (driver.Driver, error) { return open("libcuda.so.1") })

// system is the driver and the devices that it shows.
type system struct {
	api        *api
	version    int
	generation int // the latest major version of CUDA that the driver runs
	visible    []identity
	opened     driverapi.Opened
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
	s := &system{api: a}
	c := a.Begin()
	c.Do(a.init, 0)
	s.version = int(c.Get(a.driverGetVersion))
	s.generation = s.version / 1000
	s.visible = make([]identity, c.Get(a.deviceGetCount))
	for ordinal := range s.visible {
		id := &s.visible[ordinal]
		id.handle = c.Get(a.deviceGet, uintptr(ordinal))
		c.Do(a.deviceGetUUID, c.Pin(id.uuid[:]), id.handle)
	}
	switch err := c.Finish(); {
	case err != nil:
		return nil, err
	case s.generation < oldestCUDA:
		return nil, fmt.Errorf("the NVIDIA driver is for CUDA %d: %s", s.generation, adviceNewerDriver)
	case len(s.visible) == 0:
		return nil, fmt.Errorf("%w: %s", ErrNoDevice, adviceNoDevice)
	}
	return s, nil
}

func (s *system) Vendor() driver.Vendor { return driver.NVIDIA }

func (s *system) Count() (int, error) { return len(s.visible), nil }

func (s *system) Current() (int, error) {
	c := s.api.Begin()
	if c.Get(s.api.GetCurrent) == 0 {
		return 0, c.Finish()
	}
	handle := c.Get(s.api.ctxGetDevice)
	return max(0, slices.IndexFunc(s.visible, func(id identity) bool { return id.handle == handle })), c.Finish()
}

// MemoryAt uses the plural query, which needs no context and takes ordinary host memory without an error.
func (s *system) MemoryAt(address uintptr) (driver.Memory, driver.Span) {
	frame := dl.NewFrame()
	defer frame.Release()
	attributes := [...]int32{pointerMemoryType, pointerRangeStart, pointerRangeSize}
	results := [len(attributes)]uintptr{frame.Out(0), frame.Out(1), frame.Out(2)}
	code := frame.Call(s.api.pointerGetAttributes, uintptr(len(results)),
		frame.StageAside(memory.Bytes(attributes[:])), frame.Stage(memory.Bytes(results[:])), address)
	switch {
	case int32(code) != driverapi.Success || frame.Word(0) == 0:
		return driver.Ordinary, driver.Span{}
	case frame.Word(0) == memoryTypeHost:
		return driver.Pinned, driver.Span{}
	}
	return driver.OnDevice, driver.Span{Start: frame.Word(1), Bytes: frame.Word(2)}
}

func (s *system) Open(ordinal int) (driver.Device, error) {
	return s.opened.Get(driver.NVIDIA, ordinal, len(s.visible), s.openDevice)
}

func (s *system) openDevice(ordinal int) (driver.Device, error) {
	id := s.visible[ordinal]
	d := &device{api: s.api, system: s, handle: id.handle, ordinal: ordinal}
	c := s.api.Begin()
	c.Relax()
	name := make([]byte, 256)
	c.Do(s.api.deviceGetName, c.Pin(name), uintptr(len(name)), id.handle)
	busID := make([]byte, 32)
	c.Do(s.api.deviceGetPCIBusID, c.Pin(busID), uintptr(len(busID)), id.handle)
	// Drivers before CUDA 12.3 cannot say. Taking turns is right in either case.
	c.Tolerate(errorInvalidValue, s.api.deviceGetAttribute, c.Out(0), attributeMPSEnabled, id.handle)
	underMPS := c.Word(0) != 0
	major := c.Get(s.api.deviceGetAttribute, attributeCapabilityMajor, id.handle)
	minor := c.Get(s.api.deviceGetAttribute, attributeCapabilityMinor, id.handle)
	info := driver.Info{
		Name:       unix.ByteSliceToString(name),
		UUID:       id.uuid,
		Target:     fmt.Sprintf("sm_%d%d", major, minor),
		Processors: int(c.Get(s.api.deviceGetAttribute, attributeMultiprocessorCount, id.handle)),
		Threads:    driverapi.BlockThreads,
		BusID:      strings.ToLower(unix.ByteSliceToString(busID)),
		TimeSliced: !underMPS,
	}
	if c.Err == nil && major < oldestCapability {
		c.Err = fmt.Errorf("%s has compute capability %d.%d: use a GPU with %d.0 or later (Ampere and newer), or host memory",
			info.Name, major, minor, oldestCapability)
	}
	d.overlaps = major >= overlappingCapability && s.version >= overlappingDriver
	d.context = c.Get(s.api.primaryCtxRetain, id.handle)
	d.Device = driverapi.NewDevice(&s.api.API, d.context, info, toolchain(info.Target, s.generation))
	d.Sharing = driverapi.NewSharing(d.Device, d, s, ordinal)
	return d, c.Finish()
}
