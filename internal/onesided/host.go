package onesided

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/memory"
)

// Host is the windows of a rank that has no GPU. It is its agent's Sink.
type Host struct {
	*Board
	// News tells the rank's waiters to look again.
	News func()

	agent atomic.Pointer[Agent]
	// polled says that a waiter has made a pass since the agent's goroutine last looked, so that one need not listen.
	polled  atomic.Bool
	yielded chan struct{}

	counting sync.Mutex
	distant  map[int]*Counters
}

// NewHost returns windows that reach only the ranks of the board.
func NewHost(board *Board, news func()) *Host {
	return &Host{Board: board, News: news, yielded: make(chan struct{}, 1), distant: map[int]*Counters{}}
}

// CountersOf returns those of a peer's signals to this rank.
func (h *Host) CountersOf(peer int) *Counters {
	if place, near := h.PlaceOf(peer); near {
		return &h.pair(place, h.place).counters
	}
	h.counting.Lock()
	defer h.counting.Unlock()
	if h.distant[peer] == nil {
		h.distant[peer] = new(Counters)
	}
	return h.distant[peer]
}

// Reaches reports whether CopyTo can write a peer's part of a window.
func Reaches(w *call.Window, peer int) bool {
	return w.Bases[peer] != 0 || w.Neighbours[peer].Address != 0
}

// CopyTo writes a range of a put to the neighbour at a place, unless that has closed the window. It reports false if
// the neighbour's process is gone.
func (h *Host) CopyTo(place int, put *call.OneSided, from, bytes int) (alive bool, err error) {
	peer, writing := int(put.Root), &h.pair(h.place, place).writing
	writing.Store(1)
	defer storeRelease(writing, 0)
	w, src, at := put.Window, unsafe.Add(put.Src.Host, from), uintptr(put.Offset+from)
	switch dst := memory.Pointer(w.Bases[peer] + at); {
	case h.slots[place][w.Neighbours[peer].Slot].Load() != uint64(w.Number):
	case w.Bases[peer] == 0:
		err = copyToProcess(h.group.Peers()[peer].PID, w.Neighbours[peer].Address+at, src, bytes)
	case place == h.place: // the ranges may overlap
		copy(unsafe.Slice((*byte)(dst), bytes), unsafe.Slice((*byte)(src), bytes))
	default:
		copyToWindow(dst, src, bytes, put.Src.Bytes)
	}
	if err == nil || errors.Is(err, unix.ESRCH) {
		return err == nil, nil
	}
	return true, &fault.Error{Kind: fault.Aborted, Cause: err, Detail: fmt.Sprintf(
		"cannot write to the window of rank %d: %v; keep its memory allocated and writable until it is closed", peer, err)}
}

// SignalTo tells the neighbour at a place how many signals it has been sent, after all earlier copies.
func (h *Host) SignalTo(place, counter int, sent uint64) {
	storeRelease(&h.pair(h.place, place).counters[counter], sent)
}

// storeRelease does not wait for the copy's cache lines, so that the word's own is fetched beside them.
func storeRelease(word *atomic.Uint64, value uint64) {
	memory.StoreRelease((*uint64)(unsafe.Pointer(word)), value)
}

// Write implements Sink.
func (h *Host) Write(to, from uintptr, bytes int) bool {
	copyToWindow(memory.Pointer(to), memory.Pointer(from), bytes, bytes)
	return true
}

// Signal implements Sink.
func (h *Host) Signal(peer, counter int) { h.CountersOf(peer)[counter].Add(1) }

// Mark implements Sink. Every write lands at once.
func (h *Host) Mark() uint64 { return 0 }

// Landed implements Sink.
func (h *Host) Landed(uint64) bool { return true }

// Stalled implements Sink.
func (h *Host) Stalled() bool { return false }

// Advance implements Sink.
func (h *Host) Advance() bool { return false }

const (
	// lookTime is how soon the agent's goroutine takes over from a waiter that has stopped polling.
	lookTime = time.Millisecond
	// A sleep's limit only bounds the damage of news that was missed. It doubles while there is none.
	firstSleep, longestSleep = 100 * time.Millisecond, time.Minute
)

// Serve starts the goroutine that makes the agent's passes while no waiter does.
func (h *Host) Serve(a *Agent) {
	h.agent.Store(a)
	a.running.Go(func() {
		timer := time.NewTimer(lookTime)
		defer timer.Stop()
		for limit := firstSleep; a.open.Err() == nil && a.Monitor.Err() == nil; {
			switch {
			case h.polled.Swap(false):
				limit = firstSleep
				timer.Reset(lookTime)
				select {
				case <-timer.C:
				case <-h.yielded:
				}
			case a.Pass(true):
				limit = firstSleep
				h.News()
			default:
				a.Network.Sleep(limit)
				limit = min(2*limit, longestSleep)
			}
		}
	})
}

// Send starts a put over the network.
func (h *Host) Send(p *Put) {
	if a := h.agent.Load(); a.Start(p) {
		a.Network.Interrupt()
	}
}

// Poll lets a waiter do the agent's work, which spares it the time that a goroutine takes to wake.
func (h *Host) Poll() (moved bool) {
	a := h.agent.Load()
	if a == nil {
		return false
	}
	if !h.polled.Load() {
		h.polled.Store(true)
		a.Network.Interrupt() // what the goroutine has prepared for its sleep will not hold
	}
	return a.TryPass()
}

// Yield says that a waiter stops polling, to sleep until there is News.
func (h *Host) Yield() {
	if a := h.agent.Load(); a != nil && h.polled.Swap(false) {
		a.Network.Interrupt()
		select {
		case h.yielded <- struct{}{}:
		default:
		}
	}
}

// Quiesce is the agent's, if there is one.
func (h *Host) Quiesce() {
	if a := h.agent.Load(); a != nil {
		a.Quiesce()
	}
}
