// Package hip drives AMD GPUs through the HIP runtime and hipRTC, both loaded at run time. The runtime
// applies ROCR_VISIBLE_DEVICES, HIP_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES, so ordinals are the application's.
package hip

import (
	"crypto/sha256"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/memory"
)

// Open loads and initialises the HIP runtime. Every call gives the same result.
func Open() (driver.Driver, error) { return openOnce() }

var openOnce = sync.OnceValues(func() (driver.Driver, error) {
	r, err := findRuntime()
	if err != nil {
		return nil, err
	}
	return open(r)
})

// system is the runtime and the devices that it shows.
type system struct {
	*runtime
	visible []driver.Info
	opened  driverapi.Opened
}

func open(r *runtime) (driver.Driver, error) {
	s := &system{runtime: r}
	c := r.Begin()
	c.Tolerate(errorNoDevice, r.getDeviceCount, c.Out(0))
	for ordinal := range c.Word(0) {
		s.visible = append(s.visible, s.describe(&c, ordinal))
	}
	if err := c.Finish(); err != nil {
		return nil, err
	}
	if len(s.visible) == 0 {
		return nil, r.noDevice()
	}
	return s, nil
}

func (s *system) describe(c *driverapi.Caller, ordinal uintptr) driver.Info {
	answer, busID := make([]properties, 1), make([]byte, 32)
	c.Do(s.getDeviceProperties, c.Pin(memory.Bytes(answer)), ordinal)
	c.Do(s.deviceGetPCIBusID, c.Pin(busID), uintptr(len(busID)), ordinal)
	p := &answer[0]
	info := driver.Info{
		Vendor:     driver.AMD,
		Name:       unix.ByteSliceToString(p.name[:]),
		Target:     unix.ByteSliceToString(p.target[:]),
		Processors: int(p.computeUnits),
		Threads:    driverapi.BlockThreads,
		BusID:      strings.ToLower(unix.ByteSliceToString(busID)),
	}
	info.FNUZ = architectures[architectureOf(info.Target)].fnuz
	if info.Name == "" { // without libdrm's list of names
		info.Name = "AMD " + architectureOf(info.Target)
	}

	// HIP's own UUID is the same for all partitions of a GPU, and for all GPUs that have no serial number.
	// The bus ID tells them apart, except for partitions under the first releases of ROCm 6.
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	digest := sha256.Sum256(slices.Concat(boot, p.uuid[:], []byte(info.BusID)))
	for info.UUID = driver.UUID(digest[:]); s.ordinalOf(info.UUID) >= 0; {
		info.UUID[0]++
	}
	return info
}

// ordinalOf returns -1 for a device that is not visible.
func (s *system) ordinalOf(id driver.UUID) int {
	return slices.IndexFunc(s.visible, func(info driver.Info) bool { return info.UUID == id })
}

func (s *system) Vendor() driver.Vendor { return driver.AMD }

func (s *system) Count() (int, error) { return len(s.visible), nil }

func (s *system) Current() (int, error) {
	c := s.Begin()
	ordinal := c.Get(s.GetCurrent)
	return int(ordinal), c.Finish()
}

func (s *system) MemoryAt(address uintptr) (driver.Memory, driver.Span) {
	c := s.Begin()
	c.Tolerate(errorInvalidValue, s.pointerGetAttributes, c.Out(0), address)
	kind := int32(c.Word(0)) // the first field of four words
	switch err := c.Finish(); {
	case err == nil && kind == memoryTypeHost:
		return driver.Pinned, driver.Span{}
	case err == nil && (kind == memoryTypeDevice || kind == memoryTypeManaged):
		return driver.OnDevice, driver.Span{}
	}
	return driver.Ordinary, driver.Span{}
}

func (s *system) Open(ordinal int) (driver.Device, error) {
	return s.opened.Get(driver.AMD, ordinal, len(s.visible), s.openDevice)
}

func (s *system) openDevice(ordinal int) (driver.Device, error) {
	info := s.visible[ordinal]
	if err := s.checkTarget(info.Target); err != nil {
		return nil, fmt.Errorf("%s: %w", info.Name, err)
	}
	common := driverapi.NewDevice(&s.API, uintptr(ordinal), info, s.toolchain(info.Target))
	d := &device{Device: common, system: s, ordinal: uintptr(ordinal)}
	common.SynchronizeBesideCapture = d.synchronizeByEvent
	d.Sharing = driverapi.NewSharing(common, d, s, ordinal)
	return d, nil
}
