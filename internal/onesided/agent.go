// Package onesided carries puts and signals to ranks that make no call for them: through the memory of one host, and
// through an agent at each end of a network. docs/windows.md has the protocol and its invariants.
package onesided

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
)

// Sink is where an agent leaves what the network does not put into a window itself. The agent calls it under its lock,
// and no method blocks.
type Sink interface {
	// Write copies from host memory to a window, after all earlier writes. It reports false if it must be called again.
	Write(to, from uintptr, bytes int) bool
	// Signal counts a signal once all earlier writes have landed.
	Signal(peer, counter int)
	// Mark returns the point after the writes so far, and Landed reports whether those are in their windows.
	Mark() uint64
	Landed(mark uint64) bool
	// Stalled reports whether writes have been waiting to land for so long that nothing else should wait for them.
	Stalled() bool
	// Advance does what has become possible.
	Advance() (moved bool)
}

// Options describes a rank to its agent.
type Options struct {
	Group   *bootstrap.Group
	Monitor *health.Monitor
	Config  *config.Config
	Log     *slog.Logger
	// Network is the agent's alone, which closes it.
	Network *net.Transport
	Sink    Sink
}

// Exposure is one of the rank's windows.
type Exposure struct {
	// Number is a call.Window's, or else negative, for memory that is only a source.
	Number   int
	Address  uintptr
	Bytes    int
	OnDevice bool
	// Exposed is nil if the network cannot reach the memory.
	Exposed *backend.Exposed
}

// HostExposure describes a window in host memory.
func HostExposure(number int, address uintptr, bytes int) Exposure {
	exposed := &backend.Exposed{Memory: adapter.Memory{Address: address, Bytes: bytes}}
	return Exposure{Number: number, Address: address, Bytes: bytes, Exposed: exposed}
}

type exposure struct {
	Exposure
	refused bool // the log has been told
}

// Agent sends a rank's puts over the network, and takes its peers'. It works whenever Pass is called, so some goroutine
// must keep doing that. It is safe for concurrent use.
type Agent struct {
	Options
	kernelCopies bool

	mu      sync.Mutex
	windows map[int]*exposure
	latest  int
	origins map[int]*origin
	busy    []*origin
	targets []*target
	mapped  [][]byte
	halted  bool

	bytes    atomic.Int64
	draining atomic.Bool
	open     context.Context
	cancel   context.CancelFunc
	running  sync.WaitGroup
}

// NewAgent returns an agent that has no connection yet.
func NewAgent(options Options) *Agent {
	a := &Agent{Options: options, windows: map[int]*exposure{}, origins: map[int]*origin{}}
	a.kernelCopies = a.Network.Traits().KernelCopies
	// A deadline keeps the group from applying its own timeout to a peer that is merely slow.
	a.open, a.cancel = context.WithTimeout(context.Background(), config.Forever)
	a.running.Go(a.hearGreetings)
	return a
}

// working needs the lock. After a failure the sources of puts are their callers' again, so nothing may advance.
func (a *Agent) working() bool { return !a.halted && a.Monitor.Err() == nil }

// lock takes the lock, unless the agent's work has ended.
func (a *Agent) lock() (locked bool) {
	if a.mu.Lock(); a.working() {
		return true
	}
	a.mu.Unlock()
	return false
}

func (a *Agent) fail(err error) {
	if _, classified := errors.AsType[*fault.Error](err); !classified {
		err = &fault.Error{Kind: fault.Aborted, Detail: err.Error(), Cause: err}
	}
	_ = a.Monitor.Fail(err)
}

// allocate returns zeros that last until Close. Without them it fails the communicator, and returns 0.
func (a *Agent) allocate(bytes int) uintptr {
	mapped, err := memory.MapPrivate(bytes)
	if err != nil {
		a.fail(err)
		return 0
	}
	a.mapped = append(a.mapped, mapped)
	a.bytes.Add(int64(bytes))
	return addressOf(mapped)
}

// Bytes returns the memory that the agent holds.
func (a *Agent) Bytes() int { return int(a.bytes.Load()) + a.Network.Bytes() }

// Expose lets peers put into a window, and the network read it.
func (a *Agent) Expose(e Exposure) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.windows[e.Number], a.latest = &exposure{Exposure: e}, max(a.latest, e.Number)
}

// exposureOf returns a window that holds a range and that the network may reach, or nil. It always picks the same one.
func (a *Agent) exposureOf(address uintptr, bytes int, onDevice bool) (found *exposure) {
	for _, e := range a.windows {
		holds := address >= e.Address && address+uintptr(bytes) <= e.Address+uintptr(e.Bytes)
		if holds && e.OnDevice == onDevice && e.Exposed != nil && (found == nil || e.Number < found.Number) {
			found = e
		}
	}
	return found
}

// Start queues a put behind the earlier ones to its peer, and sends what it can. It reports whether anything is left
// for Pass to send.
func (a *Agent) Start(p *Put) (more bool) {
	if !a.lock() {
		return false
	}
	defer a.mu.Unlock()
	o := a.originTo(p.Peer)
	if o == nil {
		return false
	}
	o.add(p)
	o.advance()
	return !o.idle()
}

// StartFromDevice is Start for a source on a GPU. It starts nothing unless an adapter reads that memory, which it may
// not know yet.
func (a *Agent) StartFromDevice(p *Put) (started, known bool) {
	if !a.lock() {
		return false, false
	}
	defer a.mu.Unlock()
	window, o := a.exposureOf(p.Src, p.Bytes, true), a.originTo(p.Peer)
	// The connection to a peer that has left would never say. Start deals with such a peer.
	if window == nil || o == nil || hasLeft(a.Group, p.Peer) {
		return false, true
	}
	if started, known = o.openLane().reaches(a, window); started {
		p.OnDevice = true
		o.add(p)
	}
	return started, known
}

// Pass moves what it can. If it sleeps, the network's Sleep may follow unless something has moved.
func (a *Agent) Pass(sleeps bool) (moved bool) {
	if !a.lock() {
		return false
	}
	defer a.mu.Unlock()
	if sleeps {
		a.Network.PrepareSleep()
	}
	return a.pass()
}

// TryPass is Pass, unless another goroutine is at it.
func (a *Agent) TryPass() (moved bool) {
	if !a.mu.TryLock() {
		return false
	}
	defer a.mu.Unlock()
	return a.working() && a.pass()
}

func (a *Agent) pass() (moved bool) {
	moved = a.Sink.Advance()
	for _, t := range a.targets {
		moved = t.advance() || moved
	}
	kept := a.busy[:0]
	for _, o := range a.busy {
		moved = o.advance() || moved
		if o.listed = !o.idle(); o.listed {
			kept = append(kept, o)
		}
	}
	a.busy = kept
	a.Network.Flush()
	return moved
}

// Quiesce follows a failure, and returns when no pass is under way.
func (a *Agent) Quiesce() {
	if a.lock() {
		a.mu.Unlock()
	}
}
