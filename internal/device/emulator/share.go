package emulator

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"github.com/shoal/shoal/internal/device/driver"
)

// nameBytes is the length of an allocation's name: its base, then its id.
const nameBytes = 16

func (a *allocation) name() []byte {
	return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, uint64(address(a.memory))), uint64(a.id))
}

func (e *Emulator) named(name []byte) (*allocation, error) {
	if len(name) >= nameBytes {
		a := e.allocations[uintptr(binary.LittleEndian.Uint64(name))]
		if a != nil && !a.freed && uint64(a.id) == binary.LittleEndian.Uint64(name[8:]) {
			return a, nil
		}
	}
	return nil, errors.New("the handle names no live allocation of this emulator")
}

// Share puts the name of mappable memory in a file, so that a caller who loses the files finds out.
func (d *device) Share(p driver.Ptr, bytes int) (h driver.Handle, err error) {
	err = d.emulator.locked(func() error {
		a, err := d.emulator.find(p, bytes)
		switch {
		case err != nil:
			return fmt.Errorf("%w: %w", driver.ErrNotShareable, err)
		case bytes == 0:
			return fmt.Errorf("%w: the range is empty", driver.ErrNotShareable)
		case a.device != d:
			return fmt.Errorf("%w: it belongs to device %d", driver.ErrNotShareable, a.device.ordinal)
		case a.kind == pooled:
			return fmt.Errorf("%w: it comes from a pool", driver.ErrNotShareable)
		}
		h.Offset = int(p - address(a.memory))
		if a.kind == ordinary {
			h.IPC = a.name()
			return nil
		}
		file, err := memoryFile(a.name())
		if err == nil {
			h.Segments, h.Files = []int{len(a.memory)}, []*os.File{os.NewFile(uintptr(file), "emulated memory")}
		}
		return err
	})
	return h, err
}

// Map takes handles of this emulator, where a real driver takes those of other processes.
func (d *device) Map(h driver.Handle) (m driver.Mapping, err error) {
	if err := h.Check(); err != nil {
		return m, err
	}
	name := h.IPC
	if len(name) == 0 {
		name = make([]byte, nameBytes)
		if _, err := h.Files[0].ReadAt(name, 0); err != nil {
			return m, fmt.Errorf("reading the handle's file: %w", err)
		}
	}
	err = d.emulator.locked(func() error {
		a, err := d.emulator.named(name)
		if err != nil {
			return err
		}
		if err := d.checkPath(a.device); err != nil {
			return err
		}
		m = d.mapping(a, h.Offset)
		return nil
	})
	return m, err
}

func (d *device) mapping(a *allocation, offset int) driver.Mapping {
	a.mappings++
	m := driver.Mapping{Address: address(a.memory) + uintptr(offset), UnmapWaits: a.kind == ordinary}
	mapped := true
	m.Unmap = func() error {
		return d.emulator.locked(func() error {
			if !mapped {
				return fmt.Errorf("%#x was unmapped twice", m.Address)
			}
			mapped = false
			if m.UnmapWaits {
				if err := d.drain(); err != nil {
					return err
				}
			}
			a.mappings--
			return d.emulator.collect(a)
		})
	}
	return m
}

func (d *device) Reaches(p driver.Ptr, bytes int) bool {
	d.emulator.mutex.Lock()
	defer d.emulator.mutex.Unlock()
	a, err := d.emulator.find(p, bytes)
	if err != nil {
		return d.emulator.addressable(p, bytes) == nil
	}
	return a.device == d || a.kind != pooled && d.checkPath(a.device) == nil
}
