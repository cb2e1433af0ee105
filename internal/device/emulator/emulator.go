// Package emulator runs the real kernel source on the CPU, behind the driver interface. It is for
// tests only, and needs a C++ compiler.
//
// Every GPU thread is a fiber. One scheduler interleaves all launches in a random order, and starves
// threads, warps, blocks and launches until the others have run as far ahead as they can. Packs are
// weakly ordered: load_pack may return an old value unless the writer has passed fence_release and
// the reader load_acquire. Misaligned and stray accesses and misused barriers stop the emulator, and
// every later call returns the error.
//
// Options describes the paths between the devices. An access without a path, to another device's pool, or to VMM
// memory without access stops the emulator too. Lines tear over paths without whole lines, and in pinned host memory.
// All this applies to the functions of platform.cuh: a plain C++ access always goes straight to memory.
//
// The seed fixes the scheduler's choices but not the moment at which goroutines queue work, so it
// repeats a run of several ranks only roughly.
package emulator

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"sync"

	"github.com/shoal/shoal/internal/device/driver"
)

const (
	// blocksPerProcessor matches the launch bounds in platform.cuh.
	blocksPerProcessor = 2
	deviceName         = "Shoal emulator"
)

var errClosed = errors.New("the emulator is closed")

// Options describes the emulated machine.
type Options struct {
	// Vendor sets the lengths of warps and lines. AMD's devices are MI300s, whose 8-bit floats are FNUZ.
	Vendor  driver.Vendor
	Devices int // 1 if zero
	// BusIDs gives the first devices addresses on PCI, by which a topology file can name them.
	BusIDs []string
	// Serial tells the devices of emulators that stand for different hosts apart.
	Serial uint32
	// Target is what the devices report as theirs, "host" if empty. It changes no code.
	Target string
	// Link describes the path between two different devices, and need not set Known. If it is nil, all reach each
	// other with whole lines.
	Link func(from, to int) driver.Link
	// BrokenP2P picks paths that are reported as Link says, but drop kernels' stores and give all ones to their loads.
	BrokenP2P func(from, to int) bool
	// GPUDirect is what the devices report. A network reaches their memory at its own address.
	GPUDirect driver.GPUDirect
	// TearingLoads lets load_lines give a line's last pack new and the rest old, even over a path with whole lines.
	// A load that starts after the last pack has been seen is still right.
	TearingLoads bool
	// AllowFreeWhileMapped lets Free take memory that is still mapped, which then lasts until its last Unmap.
	AllowFreeWhileMapped bool
	// Processors is per device, 16 if zero. Each holds two blocks; further blocks wait for room.
	Processors int
	Threads    int // per block, two warps if zero
	Seed       uint64
	// Crowd is how many emulators share a processor. One whose kernels all wait then naps so many times as long.
	Crowd int
	// Defines are added to every module's.
	Defines []string
	// Rewrite, if set, is given each source file before it is compiled, so that a test can plant a fault.
	Rewrite func(file string, source []byte) []byte
	// RewriteOnly, if set, limits Rewrite to the modules with this define or main file, which spares compiling the others again.
	RewriteOnly string
	// MachineCode, if set, gives AMD's devices their kernels, in place of the source compiled for the CPU. See package cdna.
	MachineCode func(module driver.Module) ([]driver.Kernel, error)
	// StrongMemory makes every store visible at once, which tells a missing fence from other faults.
	StrongMemory bool
}

// Emulator is a driver.Driver.
type Emulator struct {
	options Options
	devices []*device
	// waiters counts the calls that are blocked in the machine, which Close must outwait.
	waiters sync.WaitGroup

	mutex       sync.Mutex // guards the rest, and the devices
	machine     *machine
	closed      bool
	misuse      error // what Close reports, in case a caller dropped the error
	lastHandle  uintptr
	allocations map[driver.Ptr]*allocation
	pinned      map[driver.Ptr]int // lengths
	streams     map[driver.Stream]*stream
	events      map[driver.Event]*event
}

// New starts an emulator. The first call on a machine compiles its runtime.
func New(o Options) (*Emulator, error) {
	o.Devices, o.Processors, o.Threads = cmp.Or(o.Devices, 1), cmp.Or(o.Processors, 16), cmp.Or(o.Threads, 2*o.Vendor.Lanes())
	if o.Devices < 0 || o.Processors < 0 || o.Threads < 0 {
		return nil, errors.New("an emulator's devices, processors and threads cannot be negative")
	}
	m, err := startMachine(o)
	if err != nil {
		return nil, err
	}
	e := &Emulator{
		options:     o,
		machine:     m,
		lastHandle:  0x1000,
		allocations: map[driver.Ptr]*allocation{},
		pinned:      map[driver.Ptr]int{},
		streams:     map[driver.Stream]*stream{},
		events:      map[driver.Event]*event{},
	}
	for ordinal := range o.Devices {
		e.devices = append(e.devices, newDevice(e, ordinal))
	}
	return e, nil
}

// Vendor returns the one that the options name.
func (e *Emulator) Vendor() driver.Vendor { return e.options.Vendor }

// Count returns the number of devices.
func (e *Emulator) Count() (int, error) { return len(e.devices), nil }

// Open returns a device.
func (e *Emulator) Open(ordinal int) (driver.Device, error) {
	if ordinal < 0 || ordinal >= len(e.devices) {
		return nil, fmt.Errorf("there is no GPU %d: choose one from 0 to %d", ordinal, len(e.devices)-1)
	}
	return e.devices[ordinal], nil
}

// Current returns 0: the emulator has no runtime that could select another.
func (e *Emulator) Current() (int, error) { return 0, nil }

// MemoryAt says what kind of memory holds an address.
func (e *Emulator) MemoryAt(p uintptr) (driver.Memory, driver.Span) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if a, err := e.find(p, 1); err == nil {
		return driver.OnDevice, driver.Span{Start: address(a.memory), Bytes: uintptr(len(a.memory))}
	}
	if e.addressable(p, 1) == nil {
		return driver.Pinned, driver.Span{}
	}
	return driver.Ordinary, driver.Span{}
}

// Reseed restarts the scheduler's random choices.
func (e *Emulator) Reseed(seed uint64) { e.withMachine(func(m *machine) { m.reseed(seed) }) }

// Close abandons running kernels, ends all waits and frees all device memory. It returns the fault
// that stopped the emulator, if one did, and any Free of memory that was still mapped.
func (e *Emulator) Close() error {
	e.mutex.Lock()
	if e.closed {
		e.mutex.Unlock()
		return nil
	}
	e.closed = true
	err := errors.Join(e.machine.failure(), e.misuse)
	e.machine.stop()
	for _, a := range e.allocations {
		err = errors.Join(err, a.release())
	}
	e.mutex.Unlock()

	e.waiters.Wait()
	e.machine.free()
	return err
}

// locked runs one call of the driver, unless the emulator has stopped.
func (e *Emulator) locked(call func() error) error {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if err := e.health(); err != nil {
		return err
	}
	return call()
}

// withMachine works after a fault too, but does nothing after Close.
func (e *Emulator) withMachine(call func(*machine)) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if !e.closed {
		call(e.machine)
	}
}

func (e *Emulator) health() error {
	if e.closed {
		return errClosed
	}
	return e.machine.failure()
}

// await lets go of the mutex until the work is complete.
func (e *Emulator) await(work ticket) error {
	e.waiters.Add(1)
	e.mutex.Unlock()
	e.machine.wait(work)
	e.waiters.Done()
	e.mutex.Lock()
	return e.health()
}

func (e *Emulator) newHandle() uintptr {
	e.lastHandle++
	return e.lastHandle
}

type device struct {
	emulator      *Emulator
	ordinal       int
	info          driver.Info
	defaultStream *stream
	// streams has destroyed streams too, while they have work.
	streams      map[*stream]struct{}
	kernels      map[driver.Kernel]int // the sizes of their arguments
	graphs       map[driver.Graph]*graph
	widestLaunch int
	after        []ticket // reused, so that queueing allocates nothing
}

func newDevice(e *Emulator, ordinal int) *device {
	d := &device{
		emulator: e,
		ordinal:  ordinal,
		info:     e.options.info(ordinal),
		kernels:  map[driver.Kernel]int{},
		graphs:   map[driver.Graph]*graph{},
	}
	d.defaultStream = &stream{device: d}
	d.streams = map[*stream]struct{}{d.defaultStream: {}}
	return d
}

func (o *Options) info(ordinal int) driver.Info {
	info := driver.Info{
		Vendor:     o.Vendor,
		FNUZ:       o.Vendor == driver.AMD,
		Name:       deviceName,
		Target:     cmp.Or(o.Target, "host"),
		Processors: o.Processors,
		Threads:    o.Threads,
	}
	if ordinal < len(o.BusIDs) {
		info.BusID = o.BusIDs[ordinal]
	}
	copy(info.UUID[:], fmt.Sprint("emulated ", ordinal))
	binary.BigEndian.PutUint32(info.UUID[len(info.UUID)-4:], o.Serial)
	return info
}

func (d *device) Info() driver.Info { return d.info }

func (d *device) BindThread() (unbind func(), err error) {
	runtime.LockOSThread()
	return runtime.UnlockOSThread, nil
}
