package emulator

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/shoal/shoal/internal/dl"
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
	devices, residentBlocks, seed, strongMemory uint64
}

// exports are the functions of runtime.cc.
type exports struct {
	start, stop, free, reseed, failure, submit, done, wait, nanoseconds dl.Func
}

var loadRuntime = sync.OnceValues(func() (*exports, error) {
	library, err := buildRuntime()
	if err != nil {
		return nil, err
	}
	x := new(exports)
	return x, library.Bind(map[string]*dl.Func{
		"machine_start":       &x.start,
		"machine_stop":        &x.stop,
		"machine_free":        &x.free,
		"machine_reseed":      &x.reseed,
		"machine_failure":     &x.failure,
		"machine_submit":      &x.submit,
		"machine_done":        &x.done,
		"machine_wait":        &x.wait,
		"machine_nanoseconds": &x.nanoseconds,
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
	s := settings{devices: uint64(o.Devices), residentBlocks: uint64(o.Processors * blocksPerProcessor), seed: o.Seed}
	if o.StrongMemory {
		s.strongMemory = 1
	}
	frame := dl.NewFrame()
	defer frame.Release()
	bytes := unsafe.Slice((*byte)(unsafe.Pointer(&s)), unsafe.Sizeof(s))
	return &machine{exports: x, handle: frame.Call(x.start, frame.Stage(bytes))}, nil
}

func (m *machine) call(fn dl.Func, argument uintptr) uintptr {
	frame := dl.NewFrame()
	defer frame.Release()
	return frame.Call(fn, m.handle, argument)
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
	if reason := m.call(m.exports.failure, 0); reason != 0 {
		return fmt.Errorf("emulated GPU: %s", dl.String(reason))
	}
	return nil
}

func (m *machine) stop()              { m.call(m.exports.stop, 0) }
func (m *machine) free()              { m.call(m.exports.free, 0) }
func (m *machine) reseed(seed uint64) { m.call(m.exports.reseed, uintptr(seed)) }
func (m *machine) done(t ticket) bool { return m.call(m.exports.done, uintptr(t)) != 0 }
func (m *machine) wait(t ticket)      { m.call(m.exports.wait, uintptr(t)) }

func (m *machine) nanoseconds(timer uintptr) int64 {
	return int64(m.call(m.exports.nanoseconds, timer))
}
