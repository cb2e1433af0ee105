package hip

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	goruntime "runtime"
	"strings"
	"testing"
	"unsafe"
	"weak"

	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
)

// The same values as in testdata/fake.c.
const (
	used                                                = 1
	stream, urgentStream, spoiledStream, idleStream     = 0x51, 0x52, 0x53, 0x54
	serviceStream                                       = 0x55
	event, timedEvent, kernel, graph, capture, newEvent = 0xe1, 0xe2, 0xe4, 0xe6, 0xe7, 0xe8
	ordinary, onDevice, scratch, pinned, managed, bytes = 0x1000, 0x2000, 0x3000, 0x4000, 0x5000, 512
	pooled, virtual, farAway, noAccess                  = 0x6000, 0x7000, 0x8000, 0x9000
)

const ipcHandleBytes = unsafe.Sizeof(driverapi.IPCHandle{})

// withEachRelease builds testdata/fake.c against the headers of each release of ROCm.
func withEachRelease(t *testing.T, flags []string, test func(t *testing.T, r *runtime)) {
	folders := filepath.SplitList(os.Getenv("SHOAL_TEST_HIP_HEADERS"))
	if len(folders) == 0 {
		t.Skip("set SHOAL_TEST_HIP_HEADERS to ROCm's include folder, or to several")
	}
	layouts := fmt.Sprintf(`#include <stddef.h>
		#include <hip/hip_runtime_api.h>
		_Static_assert(sizeof(hipDeviceProp_tR0600) == %d && offsetof(hipDeviceProp_tR0600, uuid) == %d, "properties");
		_Static_assert(sizeof(hipIpcMemHandle_t) == %d, "IPC handle");
		_Static_assert(sizeof(hipPointerAttribute_t) <= 6 * 8, "the free words of a frame");`,
		unsafe.Sizeof(properties{}), unsafe.Offsetof(properties{}.uuid), ipcHandleBytes)
	for _, folder := range folders {
		t.Run(filepath.Base(filepath.Dir(folder)), func(t *testing.T) {
			library := filepath.Join(t.TempDir(), "libfake.so")
			command := exec.Command("cc", append(flags, "-D__HIP_PLATFORM_AMD__", "-isystem", folder, "-Werror=missing-prototypes",
				"-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library, "testdata/fake.c", "-x", "c", "-")...)
			command.Stdin, command.Stderr = strings.NewReader(layouts), os.Stderr
			check(t, command.Run())
			r, err := loadRuntime(library)
			check(t, err)
			test(t, r)
		})
	}
}

// gives returns a check of a call's two results.
func gives[T comparable](t *testing.T, want T) func(T, error) {
	return func(got T, err error) {
		t.Helper()
		if got != want || err != nil {
			t.Errorf("got %#v, %v; want %#v", got, err, want)
		}
	}
}

func TestEveryCallMatchesTheHeaders(t *testing.T) {
	withEachRelease(t, nil, func(t *testing.T, r *runtime) {
		goruntime.LockOSThread() // the runtime keeps its state by thread
		defer goruntime.UnlockOSThread()
		opened, err := open(r)
		check(t, err)
		s := opened.(*system)
		d, err := s.Open(used)
		check(t, err)

		checkDevices(t, s, d)
		checkMemory(t, s, d)
		checkSharing(t, s, d)
		checkGPUDirect(t, d)
		checkKernels(t, r, d)
		checkStreams(t, d)

		gives(t, 0)(s.Current())
		c := r.Begin()
		if mode, last := c.Get(r.ExchangeCaptureMode), int32(c.Call(r.ClearError)); mode != 0 || last != 0 {
			t.Errorf("the application's thread is left with capture mode %d and error %d", mode, last)
		}
		called := dl.String(c.Call(fakeOnly(t, r, "fake_called")))
		check(t, c.Finish())
		for name := range r.symbols() {
			if !strings.Contains(called, " "+name+" ") {
				t.Errorf("no call of %s was checked", name)
			}
		}
	})
}

func checkDevices(t *testing.T, s *system, d driver.Device) {
	gives(t, 4)(s.Count())
	gives(t, driver.Info{
		Vendor: driver.AMD, Name: "Fake GPU", UUID: d.Info().UUID, Target: "gfx942:sramecc+:xnack-",
		Processors: 38, Threads: 512, BusID: "0000:1b:00.0", FNUZ: true,
	})(d.Info(), nil)
	gives(t, driver.Link{Reachable: true})(d.LinkTo(driver.UUID{1}))
	whole := driver.Link{Known: true, Reachable: true, WholeLines: true}
	for ordinal, link := range []driver.Link{whole, whole, {Known: true, Reachable: true}, {Known: true}} {
		gives(t, link)(d.LinkTo(s.visible[ordinal].UUID))
		gives(t, ordinal)(s.ordinalOf(s.visible[ordinal].UUID), nil)
	}
	peer, err := s.Open(0)
	check(t, errors.Join(err, d.EnablePeer(peer)))

	if mi350, err := s.Open(2); s.version < rocm7 {
		drivertest.ExpectError(t, err, nil, "gfx950 needs ROCm 7.0 or later, and this is 6.")
	} else if err != nil || mi350.Info().FNUZ {
		t.Errorf("gfx950 should open, and have the OCP floats: %v", err)
	}
	_, err = s.Open(3)
	drivertest.ExpectError(t, err, nil, "gfx1100 is not supported")
	_, err = s.Open(4)
	drivertest.ExpectError(t, err, nil, "from 0 to 3", "HIP_VISIBLE_DEVICES")
}

func checkMemory(t *testing.T, s *system, d driver.Device) {
	gives[driver.Ptr](t, onDevice)(d.Alloc(bytes))
	gives[driver.Ptr](t, scratch)(d.AllocScratch(bytes))
	_, err := d.Alloc(1 << 40)
	drivertest.ExpectError(t, err, nil, "hipMalloc: hipErrorFake (faked)", "free memory")
	for address, kind := range map[uintptr]driver.Memory{
		0: driver.Ordinary, ordinary: driver.Ordinary, pinned: driver.Pinned, onDevice: driver.OnDevice, managed: driver.OnDevice,
	} {
		got, _ := s.MemoryAt(address)
		gives(t, kind)(got, nil)
	}
	base, length, err := d.Allocation(onDevice + 8)
	gives(t, [2]int{onDevice, bytes})([2]int{int(base), length}, err)
	_, _, err = d.Allocation(pinned)
	drivertest.ExpectError(t, err, nil, "not device memory")

	host := []byte("host")
	gives[driver.Ptr](t, pinned)(d.Pin(host))
	check(t, errors.Join(d.Unpin(host), d.Upload(onDevice, host, stream), d.Download(host, onDevice, stream),
		d.Zero(onDevice, bytes, stream), d.Copy(onDevice, pinned, bytes, stream), d.Free(onDevice)))
	gives(t, "back")(string(host), nil)
}

func checkSharing(t *testing.T, s *system, d driver.Device) {
	gives[driver.Ptr](t, onDevice)(d.AllocMappable(bytes))
	h, err := d.Share(onDevice+8, 8)
	check(t, err)
	own, err := d.Map(h)
	gives[driver.Ptr](t, onDevice+8)(own.Address, err)
	h.IPC[ipcHandleBytes]++ // another process made it
	theirs, err := d.Map(h)
	gives[driver.Ptr](t, scratch+8)(theirs.Address, err)
	gives(t, true)(theirs.UnmapWaits, errors.Join(own.Unmap(), theirs.Unmap()))
	h.IPC[0] = 2 // and has this one's ID
	_, err = d.Map(h)
	drivertest.ExpectError(t, err, nil, "PID namespace")
	clear(h.IPC[:ipcHandleBytes])
	_, err = d.Map(h)
	drivertest.ExpectError(t, err, nil, "hipIpcOpenMemHandle", "NCCL_P2P_DISABLE")

	gives(t, false)(d.Reaches(noAccess, 8), nil)
	refused := map[uintptr]string{ordinary: "not device memory", pinned: "host", managed: "managed", virtual: "VMM", farAway: "GPU 3"}
	if s.version >= rocm7 {
		refused[pooled] = "pool"
	}
	for p, reason := range refused {
		_, err := d.Share(p, 8)
		drivertest.ExpectError(t, err, driver.ErrNotShareable, reason)
		gives(t, p != ordinary && p != farAway)(d.Reaches(p, 8), nil)
	}
}

func checkGPUDirect(t *testing.T, d driver.Device) {
	direct := d.GPUDirect()
	gives(t, true)(direct.DmaBuf && direct.NeedsFlush && direct.NeedsFence, nil)
	buf, err := d.ExportDmaBuf(scratch+8, 8)
	gives(t, driver.DmaBuf{File: buf.File, Address: scratch, Bytes: 4096, Offset: 1 << 32})(buf, err)
	check(t, buf.File.Close())
	_, err = d.ExportDmaBuf(onDevice, 8)
	drivertest.ExpectError(t, err, nil, "hsa_amd_portable_export_dmabuf", "0x1003")
}

// fakeOnly finds a function that the real runtime lacks.
func fakeOnly(t *testing.T, r *runtime, name string) dl.Func {
	library, err := dl.Open(r.ClearError.File())
	check(t, err)
	fn, _ := library.Lookup(name)
	return fn
}

func checkKernels(t *testing.T, r *runtime, d driver.Device) {
	module, options := drivertest.SourceModule(t, "", "add"), driver.Options{CacheDir: t.TempDir()}
	plant := func(target string) {
		source, err := codecache.Read(module, CompilerFlags(target)...)
		check(t, err)
		_, err = codecache.Cache{Dir: options.CacheDir, Target: target}.Get(source.Key(), func() (codecache.Entry, error) {
			return codecache.Entry{Code: []byte("code"), Generation: r.version.major()}, nil
		})
		check(t, err)
	}
	plant("gfx942:sramecc+:xnack+")
	_, err := d.Load([]driver.Module{module}, options)
	drivertest.ExpectError(t, err, ErrNoCompiler, "libhiprtc.so")

	plant(d.Info().Target)
	kernels, err := d.Load([]driver.Module{module}, options)
	check(t, err)
	c := r.Begin()
	image := weak.Make((*byte)(dl.Pointer(c.Call(fakeOnly(t, r, "fake_image")))))
	goruntime.GC()
	gives(t, true)(image.Value() != nil, c.Finish()) // the runtime makes no copy
	gives[driver.Kernel](t, kernel)(kernels[0][0], d.Launch(kernel, 3, 512, []byte("argument"), stream))
}

func checkStreams(t *testing.T, d driver.Device) {
	gives[driver.Stream](t, stream)(d.NewStream(false))
	gives[driver.Stream](t, urgentStream)(d.NewStream(true))
	gives[driver.Event](t, timedEvent)(d.NewEvent(false))
	gives[driver.Event](t, timedEvent)(d.NewEvent(true))
	gives(t, true)(d.Done(newEvent))
	gives(t, false)(d.Done(event))
	gives(t, true)(d.Done(timedEvent))
	gives(t, 250.0)(d.Microseconds(event, timedEvent))
	gives[uint64](t, capture)(d.CaptureID(stream))
	gives[uint64](t, 0)(d.CaptureID(idleStream))
	_, err := d.CaptureID(spoiledStream)
	drivertest.ExpectError(t, err, nil, "spoiled")
	drivertest.ExpectError(t, d.Synchronize(spoiledStream), nil, "every buffer is device memory")
	gives[driver.Graph](t, graph)(d.Capture(stream, func() error { return nil }))
	check(t, errors.Join(d.Follow(stream, event), d.Record(event, stream), d.Follow(stream, event), d.Replay(graph, stream), d.Synchronize(stream),
		d.DestroyGraph(graph), d.DestroyEvent(event), d.DestroyStream(stream)))
}

func TestNoDeviceMatchesTheHeaders(t *testing.T) {
	withEachRelease(t, []string{"-DDEVICES=0"}, func(t *testing.T, r *runtime) {
		_, err := open(r)
		drivertest.ExpectError(t, err, ErrNoDevice)
	})
}
