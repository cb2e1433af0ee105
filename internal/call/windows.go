package call

import "slices"

// Window is memory that every rank has opened to the others.
type Window struct {
	// Bases holds where each rank's memory is mapped in this process, and Bytes how long it is.
	Bases []uintptr
	Bytes []int
	// Number counts the windows that a communicator has opened for puts, from 1. It is the same on all ranks.
	Number int
	// Neighbours is by rank, for the host engine. It describes those that share a host with this one.
	Neighbours []Neighbour
}

// Neighbour is a rank's part of a window on the same host.
type Neighbour struct {
	// Slot is where that rank shows that the window is open.
	Slot int
	// Address is the part's in that rank's process, if it is not mapped but the kernel will copy there.
	Address uintptr
}

// Windows is a communicator's table of windows. Ranks change it together, so an index means the
// same window to all of them.
type Windows struct {
	slots []*Window
	open  int
}

// MaxWindows bounds the table, which kernels read too.
const MaxWindows = 256

// A location is an index into the table, then an offset. Kernels decode it too.
const (
	// Private is the location of memory that is in no window.
	Private    = ^uint64(0)
	offsetBits = 48
)

// Location returns the location of an offset in a window.
func Location(index int, offset uintptr) uint64 { return uint64(index)<<offsetBits | uint64(offset) }

// Any reports whether a window is open. The answer is the same on every rank.
func (w *Windows) Any() bool { return w.open > 0 }

// Add returns the index that the window took.
func (w *Windows) Add(window *Window) int {
	w.open++
	if i := slices.Index(w.slots, nil); i >= 0 {
		w.slots[i] = window
		return i
	}
	w.slots = append(w.slots, window)
	return len(w.slots) - 1
}

// Remove frees an index.
func (w *Windows) Remove(index int) {
	w.slots[index] = nil
	w.open--
}

// Locate returns the location of a rank's own region, which Resolve turns into an address on any rank.
func (w *Windows) Locate(rank int, region *Region) uint64 {
	for i, window := range w.slots {
		if window == nil {
			continue
		}
		offset := region.Address() - window.Bases[rank]
		if offset < uintptr(window.Bytes[rank]) && int(offset)+region.Bytes <= window.Bytes[rank] {
			return Location(i, offset)
		}
	}
	return Private
}

// Resolve returns the address, in this process, of a location that the given rank reported.
func (w *Windows) Resolve(rank int, location uint64) uintptr {
	return w.slots[location>>offsetBits].Bases[rank] + uintptr(location&(1<<offsetBits-1))
}
