package gpu

import (
	"slices"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/mem"
)

// Window is memory of each rank of the machine, as far as this rank's GPU reaches it.
type Window struct {
	*call.Window
	// Own is nil if this rank's part is empty. Peers is by seat, with nil for this rank and for any that is out of reach.
	Own   *mem.Registration
	Peers []*mem.Mapping
	// Complete says that every rank of the communicator reaches every other's part.
	Complete bool
}

// oneSided is what an engine has from its first window on. The engine's lock guards it.
type oneSided struct {
	kernels kernels.OneSided
	// counters holds a table of call.Counters words for each counterKind and seat, and then a kernels.AccessState.
	counters *Window
	windows  []*Window
	pending  accessList
	copies   driver.Copies
	// copyStreams let the copies of a collective run side by side.
	copyStreams []driver.Stream
	// putsWait says that the latest puts may be in one kernel with waits.
	putsWait bool
	// lanes is the width of the device's warps.
	lanes int
}

type counterKind int

// Peers write the first kind, and the rank's own kernels the others.
const (
	signalsArrived counterKind = iota
	signalsSent
	signalsTaken
	counterKinds
)

func (e *Engine) counterAt(kind counterKind, seat, counter int) uintptr {
	return uintptr(8 * ((int(kind)*e.width+seat)*call.Counters + counter))
}

// PrepareSignals loads the one-sided kernels, and returns the memory for the window that OpenSignals takes.
func (e *Engine) PrepareSignals() (counters *mem.Block, err error) {
	if e.oneSided.kernels, err = kernels.LoadOneSided(e.device, e.device.compiling); err != nil {
		return nil, err
	}
	return e.heap.Alloc(mem.Scratch, int(e.counterAt(counterKinds, 0, 0)+unsafe.Sizeof(kernels.AccessState{})))
}

// OpenSignals must come before any one-sided call.
func (e *Engine) OpenSignals(counters *Window) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.oneSided.counters, e.oneSided.lanes = counters, e.device.Info().Vendor.Lanes()
	for i, q := range [...]*sequence{&e.puts, &e.waits} {
		q.eager.receipt = &receipt{word: &e.status.Receipts[i], address: e.pinned.Address + unsafe.Offsetof(e.status.Receipts) + uintptr(8*i)}
	}
}

// OpenWindow lets calls use a window.
func (e *Engine) OpenWindow(w *Window) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.oneSided.windows = append(e.oneSided.windows, w)
}

// CloseWindow undoes OpenWindow. Launches that are queued keep the peers' memory.
func (e *Engine) CloseWindow(w *Window) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.oneSided.windows = slices.DeleteFunc(e.oneSided.windows, func(other *Window) bool { return other == w })
	for _, m := range w.Peers {
		if m != nil && !e.closed {
			m.Forget()
		}
	}
}

// windowNumbered returns nil for one that is closed. Windows are opened in the order of their numbers.
func (e *Engine) windowNumbered(number int) *Window {
	i, found := slices.BinarySearchFunc(e.oneSided.windows, number, func(w *Window, number int) int { return w.Number - number })
	if !found {
		return nil
	}
	return e.oneSided.windows[i]
}

func (e *Engine) seatOf(rank int) int {
	seat, _ := slices.BinarySearch(e.table.Transports.Machine(e.rank), rank)
	return seat
}

// reach returns where a launch finds a rank's part, or false if that rank has closed it.
func (e *Engine) reach(w *Window, rank int, o *order) (driver.Ptr, bool) {
	return w.Bases[rank], rank == e.rank || w.Peers[e.seatOf(rank)].Use(o.capture != 0)
}

// flushCopies gives the listed copies to the copy engines.
func (e *Engine) flushCopies(o *order) error {
	copies := &e.oneSided.copies
	if len(copies.To) == 0 {
		return nil
	}
	defer copies.Reset()
	if copier, ok := e.device.Device.(driver.BatchCopier); ok && o.capture == 0 {
		if taken, err := copier.CopyBatch(copies, o.stream); taken {
			return err
		}
	}
	for i, to := range copies.To {
		if err := e.device.Copy(to, copies.From[i], copies.Bytes[i], o.stream); err != nil {
			return err
		}
	}
	return nil
}
