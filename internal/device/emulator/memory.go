package emulator

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
)

func (d *device) Alloc(bytes int) (driver.Ptr, error)        { return d.alloc(bytes, memoryKind{}) }
func (d *device) AllocScratch(bytes int) (driver.Ptr, error) { return d.Alloc(bytes) }

func (d *device) AllocMappable(bytes int) (driver.Ptr, error) {
	return d.alloc(bytes, memoryKind{segments: []int{bytes}})
}

// AllocPool returns memory that only its own device can use, as a stream-ordered pool does. The device's Free takes it.
func (e *Emulator) AllocPool(ordinal, bytes int) (driver.Ptr, error) {
	return e.allocOn(ordinal, bytes, memoryKind{refusal: "it comes from a pool", private: true})
}

// Virtual describes memory that an application makes with the virtual memory (VMM) calls.
type Virtual struct {
	Segments []int // lengths
	// Descriptors lets Share take it, and PeerAccess lets other devices use it without Map.
	Descriptors, PeerAccess bool
}

// AllocVirtual returns VMM memory, such as PyTorch's expandable segments. The device's Free takes it.
func (e *Emulator) AllocVirtual(ordinal int, v Virtual) (driver.Ptr, error) {
	kind, total := memoryKind{segments: slices.Clone(v.Segments), private: !v.PeerAccess}, 0
	if !v.Descriptors {
		kind.refusal = "it was created without descriptors"
	}
	for _, bytes := range v.Segments {
		if bytes <= 0 {
			return 0, fmt.Errorf("a segment cannot have %d bytes", bytes)
		}
		total += bytes
	}
	return e.allocOn(ordinal, total, kind)
}

func (e *Emulator) allocOn(ordinal, bytes int, kind memoryKind) (driver.Ptr, error) {
	if _, err := e.Open(ordinal); err != nil {
		return 0, err
	}
	return e.devices[ordinal].alloc(bytes, kind)
}

// route tells the machine who may use an allocation. A mapping has the owner's address, so it opens the memory to all.
func (e *Emulator) route(a *allocation) {
	holder := a.device.owner()
	if a.private && a.mappings == 0 {
		holder |= ownerPrivate
	}
	e.machine.assign(address(a.memory), len(a.memory), holder)
}

func (d *device) alloc(bytes int, kind memoryKind) (p driver.Ptr, err error) {
	err = d.emulator.locked(func() error {
		a, err := allocate(bytes)
		if err != nil {
			return err
		}
		a.device, a.id, a.memoryKind = d, d.emulator.newHandle(), kind
		p = address(a.memory)
		d.emulator.allocations[p] = a
		d.emulator.route(a)
		return nil
	})
	return p, err
}

func (d *device) own(base driver.Ptr) (*allocation, error) {
	if a := d.emulator.allocations[base]; a != nil && a.device == d && !a.freed {
		return a, nil
	}
	return nil, fmt.Errorf("%#x is not the base of an allocation of device %d", base, d.ordinal)
}

// Free always waits for the device, so that a caller who cannot afford that finds out.
func (d *device) Free(p driver.Ptr) error {
	e := d.emulator
	return e.locked(func() error {
		if err := d.drain(); err != nil {
			return err
		}
		a, err := d.own(p)
		if err != nil {
			return err
		}
		if a.mappings > 0 && !e.options.AllowFreeWhileMapped {
			err := fmt.Errorf("the %d bytes at %#x of device %d were freed while still mapped: unmap them first", len(a.memory), p, d.ordinal)
			e.misuse = cmp.Or(e.misuse, err)
			return err
		}
		a.freed = true
		return e.collect(a)
	})
}

// collect releases an allocation that is freed and no longer mapped.
func (e *Emulator) collect(a *allocation) error {
	if !a.freed || a.mappings > 0 {
		return nil
	}
	delete(e.allocations, address(a.memory))
	e.machine.assign(address(a.memory), len(a.memory), ownerNobody)
	return a.release()
}

func within(p driver.Ptr, bytes int, base driver.Ptr, size int) bool {
	return bytes >= 0 && bytes <= size && p >= base && p-base <= uintptr(size-bytes)
}

// find returns the allocation that holds the whole range.
func (e *Emulator) find(p driver.Ptr, bytes int) (*allocation, error) {
	for base, a := range e.allocations {
		if within(p, bytes, base, len(a.memory)) {
			return a, nil
		}
	}
	return nil, fmt.Errorf("the range of %d bytes at %#x is not device memory", bytes, p)
}

func (d *device) Allocation(p driver.Ptr) (base driver.Ptr, bytes int, err error) {
	err = d.emulator.locked(func() error {
		a, err := d.emulator.find(p, 1)
		if err != nil {
			return err
		}
		base, bytes = address(a.memory), len(a.memory)
		for _, bytes = range a.segments { // as CUDA does, it gives the one segment
			if p-base < uintptr(bytes) {
				break
			}
			base += uintptr(bytes)
		}
		return nil
	})
	return base, bytes, err
}

func (d *device) Pin(memory []byte) (driver.Ptr, error) {
	p := address(memory)
	return p, d.emulator.locked(func() error {
		if len(memory) == 0 || p%uintptr(unix.Getpagesize()) != 0 {
			return errors.New("memory to pin must begin on a page and not be empty")
		}
		for base, size := range d.emulator.pinned {
			if within(p, 1, base, size) || within(base, 1, p, len(memory)) {
				return errors.New("the memory is pinned already")
			}
		}
		d.emulator.pinned[p] = len(memory)
		d.emulator.machine.assign(p, len(memory), ownerHost)
		return nil
	})
}

func (d *device) Unpin(memory []byte) error {
	return d.emulator.locked(func() error {
		if err := d.drain(); err != nil {
			return err
		}
		if d.emulator.pinned[address(memory)] == 0 {
			return errors.New("the memory is not pinned")
		}
		d.emulator.machine.assign(address(memory), d.emulator.pinned[address(memory)], ownerNobody)
		delete(d.emulator.pinned, address(memory))
		return nil
	})
}

// transfer gives the host a range of device memory once the stream has drained.
func (d *device) transfer(p driver.Ptr, bytes int, handle driver.Stream, use func(memory []byte)) error {
	return d.onStream(handle, func(s *stream) error {
		if err := s.drain(); err != nil || bytes == 0 {
			return err
		}
		a, err := d.emulator.find(p, bytes)
		if err == nil {
			use(a.memory[p-address(a.memory):][:bytes])
		}
		return err
	})
}

func (d *device) Upload(dst driver.Ptr, src []byte, stream driver.Stream) error {
	return d.transfer(dst, len(src), stream, func(memory []byte) { copy(memory, src) })
}

func (d *device) Download(dst []byte, src driver.Ptr, stream driver.Stream) error {
	return d.transfer(src, len(dst), stream, func(memory []byte) { copy(dst, memory) })
}

func (d *device) Zero(dst driver.Ptr, bytes int, stream driver.Stream) error {
	return d.transfer(dst, bytes, stream, zero)
}

func (d *device) Copy(dst, src driver.Ptr, bytes int, handle driver.Stream) error {
	if bytes == 0 {
		return nil
	}
	return d.onStream(handle, func(s *stream) error {
		if err := errors.Join(d.emulator.addressable(dst, bytes), d.emulator.addressable(src, bytes)); err != nil {
			return err
		}
		return s.enqueue(work{to: dst, from: src, bytes: uintptr(bytes)}, nil, 0)
	})
}

func (e *Emulator) addressable(p driver.Ptr, bytes int) error {
	for base, size := range e.pinned {
		if within(p, bytes, base, size) {
			return nil
		}
	}
	_, err := e.find(p, bytes)
	return err
}
