package emulator

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"github.com/shoal/shoal/internal/device/driver"
)

// nameBytes is the length of an allocation's name: its base, then its id. A segment's file adds the segment's offset.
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
		case a.refusal != "":
			return fmt.Errorf("%w: %s", driver.ErrNotShareable, a.refusal)
		}
		if offset := int(p - address(a.memory)); a.segments == nil {
			h = driver.Handle{IPC: a.name(), Offset: offset}
		} else {
			h, err = a.shareSegments(offset, offset+bytes)
		}
		return err
	})
	return h, err
}

func (a *allocation) shareSegments(from, to int) (h driver.Handle, err error) {
	var starts []int
	start := 0
	for _, bytes := range a.segments {
		if start < to && start+bytes > from {
			starts, h.Segments = append(starts, start), append(h.Segments, bytes)
		}
		start += bytes
	}
	if len(starts) > driver.MaxSegments {
		return driver.Handle{}, fmt.Errorf("%w: the range has %d segments", driver.ErrNotShareable, len(starts))
	}
	h.Offset = from - starts[0]
	for _, start := range starts {
		file, err := memoryFile(binary.LittleEndian.AppendUint64(a.name(), uint64(start)))
		if err != nil {
			h.Close()
			return driver.Handle{}, err
		}
		h.Files = append(h.Files, os.NewFile(uintptr(file), "emulated memory"))
	}
	return h, nil
}

// locate returns the name of a handle's allocation, and the offset of the range in it.
func locate(h driver.Handle) (name []byte, offset int, err error) {
	name, offset = h.IPC, h.Offset
	next := 0
	for i, file := range h.Files {
		content := make([]byte, nameBytes+8)
		if _, err := file.ReadAt(content, 0); err != nil {
			return nil, 0, fmt.Errorf("reading the handle's file: %w", err)
		}
		start := int(binary.LittleEndian.Uint64(content[nameBytes:]))
		if i == 0 {
			name, offset = content[:nameBytes], start+h.Offset
		} else if start != next || !bytes.HasPrefix(content, name) {
			return nil, 0, errors.New("the handle's files are out of order, or belong to another handle")
		}
		next = start + h.Segments[i]
	}
	return name, offset, nil
}

// Map takes only handles of this emulator.
func (d *device) Map(h driver.Handle) (m driver.Mapping, err error) {
	if err := h.Check(); err != nil {
		return m, err
	}
	name, offset, err := locate(h)
	if err != nil {
		return m, err
	}
	err = d.emulator.locked(func() error {
		a, err := d.emulator.named(name)
		if err != nil {
			return err
		}
		if err := d.checkPath(a.device); err != nil {
			return err
		}
		m = d.mapping(a, offset)
		return nil
	})
	return m, err
}

func (d *device) mapping(a *allocation, offset int) driver.Mapping {
	a.mappings++
	d.emulator.route(a)
	m := driver.Mapping{Address: address(a.memory) + uintptr(offset), UnmapWaits: a.segments == nil}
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
			d.emulator.route(a)
			return d.emulator.collect(a)
		})
	}
	return m
}

func (d *device) Reaches(p driver.Ptr, bytes int) bool {
	d.emulator.mutex.Lock()
	defer d.emulator.mutex.Unlock()
	if bytes <= 0 {
		return false
	}
	a, err := d.emulator.find(p, bytes)
	if err != nil {
		return d.emulator.addressable(p, bytes) == nil
	}
	return a.device == d || !a.private && d.checkPath(a.device) == nil
}
