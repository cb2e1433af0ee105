package test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/memory"
)

var background = context.Background()

// failer is what both testing.T and rapid.T can do.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

func must(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

type engine string

const (
	onHost engine = "host"
	onGPU  engine = "gpu"
)

func bothEngines(t *testing.T, test func(t *testing.T, e engine)) {
	for _, e := range []engine{onHost, onGPU} {
		t.Run(string(e), func(t *testing.T) { test(t, e) })
	}
}

// world is ranks in this process, each with memory of its engine's kind.
type world struct {
	engine engine
	ranks  []*member
}

// member is one rank. Its memory is taken once: on a GPU, freeing could wait for a peer's kernel.
type member struct {
	*shoal.Comm
	device driver.Device // nil on the host
	stream driver.Stream
	memory shoal.Buffer // bytes
	used   int
}

const defaultMemory = 8 << 20

func newWorld(t testing.TB, e engine, size int) *world {
	return newWorldWith(t, e, size, defaultMemory)
}

func newWorldWith(t testing.TB, e engine, size, memoryBytes int) *world {
	t.Helper()
	var options []shoal.CommOption
	devices := 1
	if e == onGPU {
		must(t, installGPU())
		options = []shoal.CommOption{shoal.OnGPU(0)}
		if size > 8 {
			options, devices = []shoal.CommOption{shoal.OnGPU(0, 1)}, 2
		}
	}
	comms, err := shoal.Local(background, size, options...)
	must(t, err)
	w := &world{engine: e}
	t.Cleanup(func() { must(t, w.close()) })
	for rank, comm := range comms {
		m, err := newMember(comm, e, rank%devices, memoryBytes)
		must(t, err)
		w.ranks = append(w.ranks, m)
	}
	return w
}

// newSpreadWorld gives each rank a GPU of its own.
func newSpreadWorld(t *testing.T, size int) *world {
	return newWorldOnGPUs(t, defaultMemory, []int{0, 1, 2, 3, 4, 5, 6, 7}[:size]...)
}

func newWorldOnGPUs(t *testing.T, memoryBytes int, ordinals ...int) *world {
	comms, err := shoal.Local(background, len(ordinals), shoal.OnGPU(ordinals[0], ordinals[1:]...))
	must(t, err)
	w := &world{engine: onGPU}
	t.Cleanup(func() { must(t, w.close()) })
	for rank, comm := range comms {
		m, err := newMember(comm, onGPU, ordinals[rank], memoryBytes)
		must(t, err)
		w.ranks = append(w.ranks, m)
	}
	return w
}

func newMember(comm *shoal.Comm, e engine, ordinal, memoryBytes int) (*member, error) {
	m := &member{Comm: comm}
	if e == onHost {
		m.memory = shoal.Slice(make([]uint8, memoryBytes))
		return m, nil
	}
	d, err := device.OpenDriver()
	if err != nil {
		return nil, err
	}
	if m.device, err = d.Open(ordinal); err != nil {
		return nil, err
	}
	if m.stream, err = m.device.NewStream(true); err != nil {
		return nil, err
	}
	address, err := m.device.Alloc(memoryBytes)
	m.memory = shoal.Device(address, shoal.Uint8, memoryBytes)
	return m, err
}

func (w *world) close() (err error) {
	for _, m := range w.ranks {
		err = errors.Join(err, m.Close())
	}
	for _, m := range w.ranks {
		if m.device != nil {
			err = errors.Join(err, m.device.DestroyStream(m.stream), m.device.Free(m.memory.Pointer()))
		}
	}
	w.ranks = nil
	return err
}

// try runs a function on every rank at once, and returns their errors.
func (w *world) try(run func(m *member) error) []error {
	errs := make([]error, len(w.ranks))
	var running sync.WaitGroup
	for rank, m := range w.ranks {
		running.Go(func() { errs[rank] = run(m) })
	}
	running.Wait()
	return errs
}

func (w *world) each(t failer, run func(m *member) error) {
	t.Helper()
	for rank, err := range w.try(run) {
		if err != nil {
			t.Fatalf("rank %d: %v", rank, err)
		}
	}
}

// inStep runs calls, and waits for the rank's stream. Under compute-sanitizer a thread that waits for a copy can wait for
// any kernel of its context, and keeps other threads out of the driver meanwhile. So there ranks that share a context
// copy only while none is in a call.
func (m *member) inStep(calls func() error) error {
	meet := func() error {
		if os.Getenv("SHOAL_TEST_MEMCHECK") == "" {
			return nil
		}
		return m.Barrier(background)
	}
	err := errors.Join(meet(), calls())
	if m.device != nil {
		err = errors.Join(err, m.Wait(background, m.stream))
	}
	return errors.Join(err, meet())
}

// take returns the next bytes of the rank's memory, aligned to 256.
func (m *member) take(bytes int) shoal.Buffer {
	start := m.used
	m.used += (bytes + 255) &^ 255
	if m.used > m.memory.Len() {
		panic(fmt.Sprintf("the test needs %d bytes on rank %d", m.used, m.Rank()))
	}
	return m.memory.Sub(start, start+bytes)
}

// place returns a new buffer that holds the data.
func (m *member) place(t shoal.Type, data []byte) shoal.Buffer {
	b := m.take(len(data)).As(t)
	m.write(b, data)
	return b
}

func (m *member) write(b shoal.Buffer, data []byte) {
	if m.device == nil {
		copy(hostBytes(b), data)
	} else if err := m.device.Upload(b.Pointer(), data, m.stream); err != nil {
		panic(err)
	}
}

func (m *member) read(b shoal.Buffer) []byte {
	data := make([]byte, b.Len()*b.Type().Size())
	if m.device == nil {
		copy(data, hostBytes(b))
	} else if err := m.device.Download(data, b.Pointer(), m.stream); err != nil {
		panic(err)
	}
	return data
}

func hostBytes(b shoal.Buffer) []byte {
	data, err := shoal.Elements[uint8](b.As(shoal.Uint8))
	if err != nil {
		panic(err)
	}
	return data
}

// worlds keeps one world of each size for the length of a test. A real GPU has hardware queues for
// only one at a time.
type worlds struct {
	t      *testing.T
	engine engine
	bySize map[int]*world
}

func (ws *worlds) get(size int) *world {
	w := ws.bySize[size]
	if w != nil && w.ranks[0].Err() == nil {
		return w
	}
	if ws.bySize == nil || ws.engine == onGPU && realGPU() {
		for _, old := range ws.bySize {
			must(ws.t, old.close())
		}
		ws.bySize = map[int]*world{}
	}
	ws.bySize[size] = newWorld(ws.t, ws.engine, size)
	return ws.bySize[size]
}

// bytesOf returns int64 elements.
func bytesOf(values ...int) []byte { return memory.Bytes(values) }
