package driver

import (
	"errors"
	"fmt"
	"os"
	"slices"
)

// ErrNotShareable is in Share's error, with the reason, for memory that other processes cannot map.
var ErrNotShareable = errors.New("other processes cannot map this memory")

// MaxSegments bounds a Handle's files, so that one message on a Unix socket can carry them.
const MaxSegments = 250

// Handle names a range of device memory to other processes of the machine. All but Files is plain data for JSON.
type Handle struct {
	// IPC names an ordinary allocation. It is empty for memory from the virtual memory (VMM) calls.
	IPC []byte
	// Segments has the lengths of the physical allocations under a range of VMM memory, in the order of their addresses.
	Segments []int
	// Offset is where the range starts in the allocation, or in the first segment.
	Offset int
	// Files has one descriptor for each segment. While open, it keeps that segment's memory from being freed.
	Files []*os.File `json:"-"`
}

// Close closes the files. Mappings that were made from them stay.
func (h Handle) Close() {
	for _, file := range h.Files {
		_ = file.Close()
	}
}

// Check reports a handle that was damaged on its way from Share.
func (h Handle) Check() error {
	switch {
	case len(h.Files) != len(h.Segments):
		return fmt.Errorf("a memory handle has %d segments but %d files: send the files with it", len(h.Segments), len(h.Files))
	case (len(h.IPC) == 0) == (len(h.Segments) == 0), h.Offset < 0, len(h.Segments) > 0 && h.Offset >= h.Segments[0],
		slices.Contains(h.Files, nil), slices.ContainsFunc(h.Segments, func(bytes int) bool { return bytes <= 0 }):
		return errors.New("a memory handle is damaged: pass on what Share returned, unchanged")
	}
	return nil
}

// Mapping is another process's memory in this one.
type Mapping struct {
	// Address is that of the first byte that was shared.
	Address Ptr
	// UnmapWaits says that Unmap waits for every running kernel of the device.
	UnmapWaits bool
	// Unmap must be called once, when no kernel uses the memory any more, and before its owner frees it.
	Unmap func() error
}
