package cuda

import (
	"os"
	"testing"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
	"github.com/shoal/shoal/internal/dl"
)

// The same values as in testdata/virtual.c.
const (
	unknown driver.Ptr = iota << 28
	ordinary
	pool
	managed
	pinned
	virtual
	noDescriptors
	noAccess
	reserved
)

const granule = drivertest.Granule

func TestKindsOfMemory(t *testing.T) {
	d, err := fakeDevice(t)
	check(t, err)
	for _, c := range []struct {
		p       driver.Ptr
		bytes   int
		refusal string
		reached bool
	}{
		{ordinary + 8, 8, "", true},
		{ordinary + 8, granule, "leaves its allocation", false},
		{unknown + 8, 8, "not device memory", false},
		{pool, 8, "pool", true},
		{managed, 8, "managed", true},
		{pinned, 8, "host", true},
		{pinned, 3 * granule, "leaves its allocation", false},
		{virtual + 8, granule, "", true},
		{virtual + 8, 2 * granule, "leaves its allocation", false},
		{noDescriptors, 8, "POSIX_FILE_DESCRIPTOR", true},
		{noAccess, 8, "", false},
	} {
		if reached := d.Reaches(c.p, c.bytes); reached != c.reached {
			t.Errorf("Reaches gave %v for %+v", reached, c)
		}
		h, err := d.Share(c.p, c.bytes)
		if h.Close(); c.refusal != "" {
			drivertest.ExpectError(t, err, driver.ErrNotShareable, c.refusal)
		} else if err != nil || h.Offset != int(c.p%granule) || h.Check() != nil {
			t.Errorf("Share gave %+v, %v for %+v", h, err, c)
		}
	}
}

func TestOnlyDeviceMemoryHasASpan(t *testing.T) {
	system, err := open(fakeLibrary(t))
	check(t, err)
	for p, want := range map[driver.Ptr]driver.Memory{ordinary: driver.OnDevice, pinned: driver.Pinned, unknown: driver.Ordinary} {
		kind, span := system.MemoryAt(p + 8)
		if kind != want || span.Holds(p+2*granule-1) != (want == driver.OnDevice) || span.Holds(p-1) || span.Holds(p+2*granule) {
			t.Errorf("%#x gave %v and %+v", p, kind, span)
		}
	}
}

func TestAnotherProcessMapsOrdinaryMemory(t *testing.T) {
	d, err := fakeDevice(t)
	check(t, err)
	h, err := d.Share(ordinary+8, 8)
	check(t, err)
	// The driver takes the handle by value, and the fake one wants exactly these bytes.
	for i := range h.IPC {
		h.IPC[i] = byte(i + 1)
	}
	if m, err := d.Map(h); err != nil || m.Address != 0x7f0000000108 || !m.UnmapWaits {
		t.Errorf("Map gave %+v, %v", m, err)
	}
}

func TestAFailureAtAnyStepLeavesNothing(t *testing.T) {
	opened, err := fakeDevice(t)
	check(t, err)
	d := opened.(*device)
	library, err := dl.Open(d.api.memMap.File())
	check(t, err)
	var held, failAfter dl.Func
	check(t, library.Bind(map[string]*dl.Func{"fake_held": &held, "fake_fail_after": &failAfter}))
	frame := dl.NewFrame()
	defer frame.Release()
	files := func() int {
		open, err := os.ReadDir("/proc/self/fd")
		check(t, err)
		return len(open)
	}
	round := func() error {
		p, err := d.AllocMappable(granule + 1)
		if err != nil {
			return err
		}
		defer func() { check(t, d.Free(p)) }()
		h, err := d.Share(p+8, granule)
		if err != nil {
			return err
		}
		defer h.Close()
		m, err := d.Map(h)
		if err != nil {
			return err
		}
		if m.Address != reserved+8 || m.UnmapWaits || len(h.Segments) != 2 {
			t.Errorf("%+v was mapped as %+v", h, m)
		}
		return m.Unmap()
	}

	check(t, round())
	before, failures := files(), 0
	for calls := range uintptr(40) {
		frame.Call(failAfter, calls)
		if err = round(); err != nil {
			failures++
		}
		if left := int32(frame.Call(held)); left != 0 || files() != before {
			t.Fatalf("a failure after %d calls (%v) left %d objects and %d files", calls, err, left, files()-before)
		}
	}
	if failures < 20 || err != nil {
		t.Errorf("%d rounds failed, and the last gave %v", failures, err)
	}
}

func TestMappableMemoryIsOrdinaryWithoutVMM(t *testing.T) {
	d, err := fakeDevice(t, "-DVMM=0")
	check(t, err)
	if p, err := d.AllocMappable(1); p != ordinary || err != nil {
		t.Errorf("got %#x, %v", p, err)
	}
}
