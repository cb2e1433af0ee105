package emulator

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/memory"
)

// ticket names submitted work. Zero counts as complete.
type ticket uint64

// work is the twin of Work in queue.h: a launch, a copy, or else a marker.
type work struct {
	device                  uintptr
	kernel, blocks, threads uintptr
	to, from, bytes         uintptr
	timer                   uintptr
}

func (w work) isMarker() bool { return w.kernel == 0 && w.bytes == 0 }

// settings is the twin of Settings in scheduler.h.
type settings struct {
	devices, residentBlocks, seed, crowd uint64
	strongMemory, tearingLoads           bool
}

// exports are the functions of runtime.cc.
type exports struct {
	start, stop, free, reseed, failure, submit, done, wait, nanoseconds dl.Func
	assign, stored, loaded, residentBlocks                              dl.Func
}

var loadRuntime = sync.OnceValues(func() (*exports, error) {
	library, err := buildRuntime()
	if err != nil {
		return nil, err
	}
	x := new(exports)
	return x, library.Bind(map[string]*dl.Func{
		"machine_start":           &x.start,
		"machine_stop":            &x.stop,
		"machine_free":            &x.free,
		"machine_reseed":          &x.reseed,
		"machine_failure":         &x.failure,
		"machine_submit":          &x.submit,
		"machine_done":            &x.done,
		"machine_wait":            &x.wait,
		"machine_nanoseconds":     &x.nanoseconds,
		"machine_assign":          &x.assign,
		"machine_stored":          &x.stored,
		"machine_loaded":          &x.loaded,
		"machine_resident_blocks": &x.residentBlocks,
	})
})

// machine executes work in the order that its dependencies allow. It knows nothing of streams.
type machine struct {
	exports *exports
	handle  uintptr
	// staged is on the heap, for C to read. The emulator's mutex guards it.
	staged work
}

func startMachine(o Options) (*machine, error) {
	x, err := loadRuntime()
	if err != nil {
		return nil, err
	}
	s := []settings{{
		devices: uint64(o.Devices), residentBlocks: uint64(o.Processors * blocksPerProcessor), seed: o.Seed,
		crowd:        uint64(max(1, o.Crowd)),
		strongMemory: o.StrongMemory, tearingLoads: o.TearingLoads,
	}}
	frame := dl.NewFrame()
	defer frame.Release()
	return &machine{exports: x, handle: frame.Call(x.start, frame.Stage(memory.Bytes(s)), frame.Pin(memory.Bytes(o.paths())))}, nil
}

func (m *machine) call(fn dl.Func, arguments ...uintptr) uintptr {
	frame := dl.NewFrame()
	defer frame.Release()
	all := [4]uintptr{m.handle}
	return frame.Call(fn, all[:1+copy(all[1:], arguments)]...)
}

// submit needs after to be on the heap.
func (m *machine) submit(w work, argument []byte, after []ticket) ticket {
	frame := dl.NewFrame()
	defer frame.Release()
	m.staged = w
	return ticket(frame.Call(m.exports.submit, m.handle, uintptr(unsafe.Pointer(&m.staged)), frame.Stage(argument),
		uintptr(unsafe.Pointer(unsafe.SliceData(after))), uintptr(len(after))))
}

func (m *machine) failure() error {
	if reason := m.call(m.exports.failure); reason != 0 {
		return fmt.Errorf("emulated GPU: %s", dl.String(reason))
	}
	return nil
}

func (m *machine) stop()              { m.call(m.exports.stop) }
func (m *machine) free()              { m.call(m.exports.free) }
func (m *machine) reseed(seed uint64) { m.call(m.exports.reseed, uintptr(seed)) }
func (m *machine) done(t ticket) bool { return m.call(m.exports.done, uintptr(t)) != 0 }
func (m *machine) wait(t ticket)      { m.call(m.exports.wait, uintptr(t)) }

func (m *machine) nanoseconds(timer uintptr) int64 {
	return int64(m.call(m.exports.nanoseconds, timer))
}

func (m *machine) assign(base uintptr, bytes int, to owner) {
	m.call(m.exports.assign, base, uintptr(bytes), uintptr(to))
}

func (m *machine) traffic(device int, to owner) Traffic {
	return Traffic{
		Stored: int(m.call(m.exports.stored, uintptr(device), uintptr(to))),
		Loaded: int(m.call(m.exports.loaded, uintptr(device), uintptr(to))),
	}
}

func (m *machine) residentBlocks(device int) int {
	return int(m.call(m.exports.residentBlocks, uintptr(device)))
}
