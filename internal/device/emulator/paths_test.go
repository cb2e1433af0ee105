package emulator_test

import (
	"bytes"
	_ "embed"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
	"github.com/shoal/shoal/internal/device/emulator"
)

//go:embed testdata/paths.cu
var paths string

const lanes, rowBytes = 32, 32 * 16

var movers = []string{"packs", "flagged", "lines", "words"}

func launchWarp(t *testing.T, device driver.Device, name string, fields ...uintptr) {
	kernel := must(device.Load([]driver.Module{drivertest.SourceModule(t, paths, name)}, driver.Options{}))(t)[0][0]
	check(t, device.Launch(kernel, 1, lanes, drivertest.Argument(fields...), 0))
}

func row(t *testing.T, device driver.Device, fill byte) driver.Ptr {
	p := must(device.Alloc(rowBytes))(t)
	check(t, device.Upload(p, bytes.Repeat([]byte{fill}, rowBytes), 0))
	return p
}

func holds(t *testing.T, device driver.Device, p driver.Ptr, fill byte) bool {
	got := make([]byte, rowBytes)
	check(t, device.Download(got, p, 0))
	return bytes.Count(got, []byte{fill}) == rowBytes
}

func pinnedPage(t *testing.T, device driver.Device) driver.Ptr {
	page := must(unix.Mmap(-1, 0, unix.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS))(t)
	t.Cleanup(func() { check(t, unix.Munmap(page)) })
	return must(device.Pin(page))(t)
}

func everywhere(link driver.Link) func(int, int) driver.Link {
	return func(int, int) driver.Link { return link }
}

func TestTrafficIsCountedAmong64Devices(t *testing.T) {
	const devices = 64
	e, first := start(t, emulator.Options{Devices: devices, Target: "gfx942"})
	if target := first.Info().Target; target != "gfx942" {
		t.Errorf("the target is %s", target)
	}
	host := pinnedPage(t, first)
	for from := range devices {
		device, next := must(e.Open(from))(t), (from+1)%devices
		theirs := row(t, must(e.Open(next))(t), 0)
		for _, name := range movers {
			launchWarp(t, device, name, theirs, host)
		}
		check(t, device.Synchronize(0))
		moved := len(movers) * rowBytes
		want := map[int]emulator.Traffic{next: {Stored: moved}, emulator.Host: {Loaded: moved}}
		for to := emulator.Host; to < devices; to++ {
			if got := e.Traffic(from, to); got != want[to] {
				t.Errorf("from %d to %d: got %+v, want %+v", from, to, got, want[to])
			}
		}
	}
}

func TestBrokenPathDropsStoresAndLoadsOnes(t *testing.T) {
	e, broken := start(t, emulator.Options{Devices: 2, BrokenP2P: func(from, _ int) bool { return from == 0 }})
	sound := must(e.Open(1))(t)
	if link := must(broken.LinkTo(sound.Info().UUID))(t); !link.Reachable || !link.Known {
		t.Errorf("the broken path is reported as %+v", link)
	}
	for _, name := range movers {
		near, far := row(t, broken, 1), row(t, sound, 2)
		launchWarp(t, broken, name, far, near)
		launchWarp(t, broken, name, near, far)
		if !holds(t, broken, near, 0xff) || !holds(t, sound, far, 2) {
			t.Errorf("%s crossed the broken path", name)
		}
		launchWarp(t, sound, name, near, far)
		if !holds(t, sound, near, 2) {
			t.Errorf("%s did not cross the other way", name)
		}
	}
}

func TestMemoryWithoutAPathIsRefused(t *testing.T) {
	for _, name := range movers {
		e, device := start(t, emulator.Options{Devices: 2, Link: everywhere(driver.Link{})})
		other := must(e.Open(1))(t)
		near, far := row(t, device, 0), row(t, other, 0)
		expectError(t, device.EnablePeer(other), "no path")
		_, err := device.Map(must(other.Share(far, rowBytes))(t))
		expectError(t, err, "no path")
		if device.Reaches(far, rowBytes) {
			t.Error("memory without a path is said to be in reach")
		}
		launchWarp(t, device, name, far, near)
		expectError(t, device.Synchronize(0), "on device 1, to which it has no path")
	}
}

func TestOnlyItsDeviceUsesAPool(t *testing.T) {
	e, device := start(t, emulator.Options{Devices: 2})
	other, pool := must(e.Open(1))(t), must(e.AllocPool(0, rowBytes))(t)
	_, err := device.Share(pool, rowBytes)
	drivertest.ExpectError(t, err, driver.ErrNotShareable, "pool")
	if !device.Reaches(pool, rowBytes) || other.Reaches(pool, rowBytes) {
		t.Error("a pool should be in reach of its own device alone")
	}
	launchWarp(t, device, "packs", pool, pool)
	check(t, device.Synchronize(0))
	launchWarp(t, other, "packs", pool, pool)
	expectError(t, other.Synchronize(0), "in a pool of device 0")
}

func TestVirtualMemoryWithoutAccessNeedsAMapping(t *testing.T) {
	e, device := start(t, emulator.Options{Devices: 2})
	other := must(e.Open(1))(t)
	p := must(e.AllocVirtual(0, emulator.Virtual{Segments: []int{rowBytes / 2, rowBytes / 2}, Descriptors: true}))(t)
	h := must(device.Share(p, rowBytes))(t)
	defer h.Close()
	m := must(other.Map(h))(t)
	launchWarp(t, other, "packs", m.Address, m.Address)
	check(t, other.Synchronize(0))
	check(t, m.Unmap())

	slices.Reverse(h.Files)
	_, err := other.Map(h)
	expectError(t, err, "out of order")
	launchWarp(t, other, "packs", p, p)
	expectError(t, other.Synchronize(0), "without access")
}

func TestLinesTearWhereTheMachineSays(t *testing.T) {
	for name, c := range map[string]struct {
		options     emulator.Options
		loadsAgain  uintptr
		host, tears bool
	}{
		"whole lines":                 {},
		"tearing loads":               {options: emulator.Options{TearingLoads: true}, tears: true},
		"tearing loads, loaded again": {options: emulator.Options{TearingLoads: true}, loadsAgain: 1},
		"PCIe, loaded again":          {options: emulator.Options{Link: everywhere(driver.Link{Reachable: true})}, loadsAgain: 1, tears: true},
		"host memory, loaded again":   {host: true, loadsAgain: 1, tears: true},
	} {
		for seed := range uint64(3) {
			c.options.Devices, c.options.Seed = 2, seed
			e, a := start(t, c.options)
			b := must(e.Open(1))(t)
			torn, atA, atB := row(t, a, 0), row(t, a, 0), row(t, b, 0)
			if c.host {
				atA, atB = pinnedPage(t, a), pinnedPage(t, b)
			}
			launchWarp(t, a, "volley", atA, atB, torn, 1, c.loadsAgain)
			launchWarp(t, b, "volley", atB, atA, torn, 0, c.loadsAgain)
			check(t, b.Synchronize(0))
			if tore := !holds(t, a, torn, 0); tore != c.tears {
				t.Errorf("%s, seed %d: a line tore: %v", name, seed, tore)
			}
		}
	}
}

func TestResidentBlocksAreCounted(t *testing.T) {
	e, device := start(t, emulator.Options{Devices: 2, Processors: 2})
	launchWarp(t, device, "packs", row(t, device, 0), row(t, device, 0))
	check(t, device.Synchronize(0))
	if got := e.ResidentBlocks(0); got != 0 {
		t.Errorf("%d blocks are resident after their kernel", got)
	}
	launchFaulty(t, device, "sleeps", 7)
	for begin := time.Now(); e.ResidentBlocks(0) != 4 || e.ResidentBlocks(1) != 0; time.Sleep(time.Millisecond) {
		if time.Since(begin) > 5*time.Second {
			t.Fatalf("%d and %d blocks are resident, want 4 and 0", e.ResidentBlocks(0), e.ResidentBlocks(1))
		}
	}
}

func TestFreeOfMappedMemory(t *testing.T) {
	for _, allowed := range []bool{false, true} {
		e, device := start(t, emulator.Options{AllowFreeWhileMapped: allowed})
		p := row(t, device, 1)
		mapping := must(device.Map(must(device.Share(p, rowBytes))(t)))(t)
		if !allowed {
			expectError(t, device.Free(p), "still mapped")
			expectError(t, e.Close(), "still mapped")
			continue
		}
		check(t, device.Free(p))
		if !holds(t, device, mapping.Address, 1) {
			t.Error("mapped memory did not outlast Free")
		}
		check(t, mapping.Unmap())
		expectError(t, mapping.Unmap(), "twice")
		if kind, _ := e.MemoryAt(p); kind != driver.Ordinary {
			t.Error("freed memory outlasted its last mapping")
		}
		check(t, e.Close())
	}
}

func TestKernelsOf64DevicesRunTogether(t *testing.T) {
	const devices = 64
	e, first := start(t, emulator.Options{Devices: devices})
	torn, rows := row(t, first, 0), make([]driver.Ptr, devices)
	for i := range rows {
		rows[i] = row(t, must(e.Open(i))(t), 0)
	}
	// The lower half waits until the upper half serves.
	for i := range devices {
		launchWarp(t, must(e.Open(i))(t), "volley", rows[i], rows[devices-1-i], torn, uintptr(2*i/devices), 0)
	}
	for i := range devices {
		check(t, must(e.Open(i))(t).Synchronize(0))
	}
	if !holds(t, first, torn, 0) {
		t.Error("a line tore")
	}
}
