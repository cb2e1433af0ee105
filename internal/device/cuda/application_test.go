package cuda

import (
	"errors"
	"os"
	"testing"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/memory"
)

// application uses the first real GPU as a program would, with calls that Shoal itself never makes.
type application struct {
	*device
	allocAsync, freeAsync, allocManaged, memGetInfo dl.Func
}

func realGPU(t *testing.T) *application {
	system, err := Open()
	if errors.Is(err, ErrNoDriver) || errors.Is(err, ErrNoDevice) {
		t.Skip(err)
	}
	check(t, err)
	first, err := system.Open(0)
	check(t, err)
	library, err := dl.Open("libcuda.so.1")
	check(t, err)
	a := &application{device: first.(*device)}
	check(t, library.Bind(map[string]*dl.Func{
		"cuMemAllocAsync": &a.allocAsync, "cuMemFreeAsync": &a.freeAsync,
		"cuMemAllocManaged": &a.allocManaged, "cuMemGetInfo_v2": &a.memGetInfo,
	}))
	return a
}

func (a *application) pool(t testing.TB, bytes int) driver.Ptr {
	p, err := a.Create(a.allocAsync, uintptr(bytes), 0)
	check(t, errors.Join(err, a.Synchronize(0)))
	t.Cleanup(func() { check(t, a.Queue(a.freeAsync, p, 0)) })
	return p
}

func (a *application) managed(t testing.TB, bytes int) driver.Ptr {
	const attachGlobal = 1
	p, err := a.Create(a.allocManaged, uintptr(bytes), attachGlobal)
	check(t, err)
	t.Cleanup(func() { check(t, a.Free(p)) })
	return p
}

// virtual maps the start of a longer reservation, as PyTorch's expandable segments do.
func (a *application) virtual(t testing.TB, v drivertest.Virtual) driver.Ptr {
	properties := []allocationProperties{{kind: allocationPinned, location: onDevice(0)}}
	if v.Descriptors {
		properties[0].handleTypes = handleTypeDescriptor
	}
	c := a.Bind()
	made := virtualRange{bytes: 1 << 30}
	made.base = c.Get(a.api.memAddressReserve, uintptr(made.bytes), 0, 0, 0)
	next := made.base
	for _, bytes := range v.Segments {
		s := segment{c.Get(a.api.memCreate, uintptr(bytes), c.Pin(memory.Bytes(properties)), 0), next, uintptr(bytes)}
		c.Do(a.api.memMap, s.base, s.bytes, 0, s.handle, 0)
		made.segments, next = append(made.segments, s), next+s.bytes
	}
	c.Do(a.api.memSetAccess, made.base, next-made.base, stageAccess(&c, 0), 1)
	if v.PeerAccess {
		c.Do(a.api.memSetAccess, made.base, next-made.base, stageAccess(&c, 1), 1)
	}
	check(t, c.Finish())
	t.Cleanup(func() {
		c := a.Bind()
		a.dismantle(&c, made)
		check(t, c.Finish())
	})
	return made.base
}

func (a *application) captureGlobally(stream driver.Stream, queue func() error) (driver.Graph, error) {
	const global = 0
	if err := errors.Join(a.Queue(a.api.BeginCapture, stream, global), queue()); err != nil {
		return 0, err
	}
	c := a.Bind()
	c.Do(a.api.EndCapture, stream, c.Out(1))
	graph := c.Get(a.api.GraphInstantiate, c.Word(1), 0)
	c.Do(a.api.GraphDestroy, c.Word(1))
	return driver.Graph(graph), c.Finish()
}

func (a *api) currentContext() uintptr {
	c := a.Begin()
	defer func() { _ = c.Finish() }()
	return c.Get(a.GetCurrent)
}

func TestConformance(t *testing.T) {
	a := realGPU(t)
	drivertest.Run(t, drivertest.Subject{
		Driver: a.system, Options: driver.Options{Compiler: os.Getenv("SHOAL_NVRTC")},
		Application: drivertest.Application{
			AllocPool: a.pool, AllocManaged: a.managed, AllocVirtual: a.virtual,
			CaptureGlobally: a.captureGlobally, Context: a.api.currentContext,
		},
	})
}

func TestMappableMemoryIsGivenBack(t *testing.T) {
	const size, rounds = 256 << 20, 8
	a := realGPU(t)
	available := func() int {
		c := a.Bind()
		bytes := c.Get(a.memGetInfo, c.Out(1))
		check(t, c.Finish())
		return int(bytes)
	}
	before := available()
	for range rounds {
		p, err := a.AllocMappable(size)
		check(t, err)
		h, err := a.Share(p, size)
		check(t, err)
		if len(h.Segments) != 1 {
			t.Errorf("mappable memory has %d segments: the driver offers no VMM memory with descriptors", len(h.Segments))
		}
		m, err := a.Map(h)
		check(t, err)
		h.Close()
		check(t, errors.Join(m.Unmap(), a.Free(p)))
	}
	if lost := before - available(); lost > size*rounds/2 {
		t.Errorf("%d MiB stay allocated", lost>>20)
	}
}
