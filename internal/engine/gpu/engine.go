// Package gpu runs calls on device memory, as kernels on the caller's stream.
//
// All counts of calls and messages live on the device, so a captured call can be replayed.
package gpu

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/memory"
)

// statusBytes is the start of the pinned memory. Programs wait behind it to be copied to the device.
const statusBytes = 16 << 10

// Options describes a rank to its engine.
type Options struct {
	Device      *Device
	Monitor     *health.Monitor
	Connections *conn.Table
	Registry    *mem.Registry
	// Doorbells is zeros that all ranks share, and that the engine unmaps. With it, streams wait instead of kernels.
	Doorbells []byte
}

// Engine is one rank's GPU engine. It is safe for concurrent use.
type Engine struct {
	device   *Device
	monitor  *health.Monitor
	table    *conn.Table
	registry *mem.Registry
	heap     *mem.Heap
	sizes    *conn.Sizes
	rank     int
	// width is the number of ranks on the machine.
	width int

	streamWaits *streamWaits // nil where kernels may wait for their peers
	acrossHosts kernels.AcrossHosts
	meetings    atomic.Pointer[meetings] // nil unless collectives can run on the copy engines
	remote      atomic.Pointer[remote]   // nil unless one-sided calls use the network
	state       state
	pinned      *mem.Block
	status      *kernels.Status
	streams
	// deadlines counts the goroutines that wait under a context with a deadline.
	deadlines atomic.Int32
	// waryCalls is how many more collectives expect a peer to be late.
	waryCalls atomic.Int32
	backlog   backlog

	// mu guards launching, and what follows.
	mu     sync.Mutex
	closed bool
	// refusing says that the communicator is being suspended, or has been.
	refusing bool
	programs programArea
	// allPairs stands for the program of a compressed call that has none.
	allPairs *program
	args     arguments
	oneSided oneSided

	transfers struct {
		sync.Mutex
		calls    uint64
		recorder health.FlightRecorder
	}
}

// state is the addresses of what kernels keep on the device. The arrays are by conn.Collectives and conn.Transfers.
type state struct {
	blocks, pauses                    [2]driver.Ptr
	troubled, layout, drawn, programs driver.Ptr
}

// New involves no other rank. The engine takes over the table's heap, even if it fails, so Close must follow.
func New(options Options) (e *Engine, err error) {
	table := options.Connections
	e = &Engine{
		device: options.Device, monitor: options.Monitor, table: table, registry: options.Registry, heap: table.Heap,
		sizes: &table.Sizes, rank: table.Group.Rank(),
	}
	e.width = len(table.Transports.Machine(e.rank))
	if e.sizes.Hosts > 1 && e.sizes.Hosts < e.sizes.Ranks && e.sizes.HostPeers == nil {
		if e.acrossHosts, err = kernels.LoadAcrossHosts(e.device, e.device.compiling); err != nil {
			return e, err
		}
	}
	if options.Doorbells != nil {
		if e.streamWaits, err = newStreamWaits(e, options.Doorbells); err != nil {
			return e, err
		}
	}
	if err := e.createStreams(e.device, e.heap.SharedContext); err != nil {
		return e, err
	}
	if e.pinned, err = e.heap.Alloc(mem.Pinned, statusBytes+programBytes); err != nil {
		return e, err
	}
	e.status = memory.At[kernels.Status](e.pinned.Host[:statusBytes], 0)
	if table.Proxy != nil {
		table.Proxy.RestWhile(func() bool { return e.backlog.done(&e.status.Recorder) })
	}
	e.heap.Attach(e)
	return e, e.allocateState()
}

// lay gives the fields their offsets in one allocation, and returns them with its length.
func (s *state) lay(sizes *conn.Sizes) (fields []*driver.Ptr, bytes int) {
	place := func(field *driver.Ptr, count int, each uintptr) {
		*field, bytes, fields = uintptr(bytes), bytes+call.RoundUp(count*int(each), 256), append(fields, field)
	}
	for use := range s.blocks {
		place(&s.blocks[use], sizes.WideBlocks, unsafe.Sizeof(kernels.BlockState{}))
		place(&s.pauses[use], 2*sizes.WideBlocks*min(sizes.Ranks, kernels.MaxMembers), unsafe.Sizeof(kernels.Pause{}))
	}
	place(&s.troubled, 1, 8)
	place(&s.layout, 4*sizes.Ranks, 8) // counts and offsets, of both buffers
	place(&s.drawn, 1, 4)
	place(&s.programs, programBytes, 1)
	return fields, bytes
}

func (e *Engine) allocateState() error {
	s := &e.state
	fields, bytes := s.lay(e.sizes)
	block, err := e.heap.Alloc(mem.Scratch, bytes)
	if err != nil {
		return err
	}
	for _, field := range fields {
		*field += block.Address
	}
	e.programs = programArea{e.pinned.Host[statusBytes:][:programBytes], e.pinned.Address + statusBytes, s.programs}
	blocks := slices.Repeat([]kernels.BlockState{{Calls: call.FirstCount, InlineCalls: call.FirstCount}}, e.sizes.WideBlocks)
	return e.heap.Upload(s.blocks[conn.Collectives], memory.Bytes(blocks))
}

// RefuseCalls makes every launch an error from now on, or no longer.
func (e *Engine) RefuseCalls(refuse bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.refusing = refuse
}

// checkResumed needs the lock.
func (e *Engine) checkResumed() error {
	if e.refusing {
		return fault.Invalidf("the communicator is suspended; resume it first")
	}
	return nil
}

// Info describes the rank's device.
func (e *Engine) Info() driver.Info { return e.device.Info() }

// AddTraffic adds the bytes that finished kernels have sent to each peer. It returns how many of their collectives and
// receives went straight between the callers' buffers.
func (e *Engine) AddTraffic(byPeer []uint64) (direct uint64, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return 0, e.monitor.Err()
	}
	first := new(kernels.BlockState)
	for _, blocks := range e.state.blocks {
		if err := e.device.Download(kernels.Argument(first), blocks, e.heap.Stream); err != nil {
			return 0, err
		}
		direct += first.Direct
	}
	return direct, e.table.AddTraffic(byPeer)
}

// TryPause implements mem.Launcher. It sees a graph's replay only once that has begun to wait.
func (e *Engine) TryPause() bool {
	if !e.mu.TryLock() {
		return false
	}
	if !e.closed && !e.hasQueuedKernel() {
		if waits, _, _ := e.Observe(nil); len(waits) == 0 || e.monitor.Err() != nil {
			return true
		}
	}
	e.mu.Unlock()
	return false
}

// Resume implements mem.Launcher.
func (e *Engine) Resume() { e.mu.Unlock() }

// Close frees everything, the heap too. The monitor must have been stopped, which ends the kernels.
func (e *Engine) Close() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	if !e.hasQueuedKernel() {
		return e.free()
	}
	// It is behind the caller's own work, and will need its queues and its abort word.
	go func() {
		for e.hasQueuedKernel() {
			time.Sleep(maxNap)
		}
		_ = e.free() // nobody is left to tell
	}()
	return nil
}

func (e *Engine) hasQueuedKernel() bool {
	for _, q := range e.sequences() {
		if !q.eager.used {
			continue
		}
		if done, err := e.device.Done(q.eager.event); (!done || q.eager.receipt.outstanding()) && err == nil {
			return true
		}
	}
	return false
}

func (e *Engine) free() error {
	err := e.destroyStreams(e.device)
	if e.streamWaits != nil {
		err = errors.Join(err, e.streamWaits.free())
	}
	if m := e.meetings.Load(); m != nil {
		err = errors.Join(err, m.free())
	}
	return errors.Join(err, e.heap.Close())
}
