package cuda

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fakeLibrary builds testdata/fake.c and virtual.c. The functions that they leave out succeed and do nothing.
func fakeLibrary(t *testing.T, flags ...string) string {
	if _, err := exec.LookPath("cc"); err != nil {
		t.Skip("needs a C compiler")
	}
	var rest strings.Builder
	for name := range new(api).symbols() {
		fmt.Fprintf(&rest, "__attribute__((weak)) int %s(void) { return 0; }\n", name)
	}
	library := filepath.Join(t.TempDir(), "libfake.so")
	command := exec.Command("cc", append(flags, "-shared", "-fPIC", "-o", library, "testdata/fake.c", "testdata/virtual.c", "-x", "c", "-")...)
	command.Stdin, command.Stderr = strings.NewReader(rest.String()), os.Stderr
	check(t, command.Run())
	return library
}

func fakeDevice(t *testing.T, flags ...string) (driver.Device, error) {
	system, err := open(fakeLibrary(t, flags...))
	if err != nil {
		return nil, err
	}
	return system.Open(0)
}

func TestErrorsSayWhatToChange(t *testing.T) {
	_, err := open("libabsent.so.1")
	drivertest.ExpectError(t, err, ErrNoDriver, "libabsent.so.1", "install")
	_, err = open("libc.so.6")
	drivertest.ExpectError(t, err, nil, "cuInit", "release 525")
	_, err = fakeDevice(t, "-DINIT_RESULT=100")
	drivertest.ExpectError(t, err, ErrNoDevice, "cuInit: CUDA_ERROR_FAKE", "CUDA_VISIBLE_DEVICES")
	_, err = fakeDevice(t, "-DINIT_RESULT=34")
	drivertest.ExpectError(t, err, ErrNoDriver, "stubs")
	_, err = fakeDevice(t, "-DVERSION=11080")
	drivertest.ExpectError(t, err, nil, "CUDA 11", "release 525")
	_, err = fakeDevice(t, "-DCAPABILITY=7")
	drivertest.ExpectError(t, err, nil, "Fake GPU has compute capability 7.0", "8.0 or later")

	d, err := fakeDevice(t)
	check(t, err)
	_, err = d.Alloc(1234)
	drivertest.ExpectError(t, err, nil, "1234 bytes", "cuMemAlloc_v2", "free memory")
}

func TestArgumentsArrive(t *testing.T) {
	d, err := fakeDevice(t)
	check(t, err)
	if want := (driver.Info{Name: "Fake GPU", Target: "sm_90", Processors: 132, Threads: 512, TimeSliced: true}); d.Info() != want {
		t.Errorf("got %+v, want %+v", d.Info(), want)
	}
	check(t, d.Launch(7, 3, 512, []byte("argument"), 9))
}

func TestThreadStateIsRestored(t *testing.T) {
	opened, err := fakeDevice(t)
	check(t, err)
	d := opened.(*device)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	const foreign, none = 0xf0, 0
	checkThreadState(t, d, foreign)
	checkThreadState(t, d, none)
}

func checkThreadState(t *testing.T, d *device, found uintptr) {
	const globalMode = 0
	c := d.api.Begin()
	c.Do(d.api.SetCurrent, found)
	unbind, err := d.BindThread()
	check(t, err)
	if check(t, d.Synchronize(9)); d.api.currentContext() != d.context {
		t.Error("a bound thread lacks the device's context")
	}
	unbind()
	check(t, d.Launch(7, 3, 512, []byte("argument"), 9))
	if done, err := d.Done(1); done || err != nil {
		t.Errorf("Done gave %v, %v for an event that is not ready", done, err)
	}
	_, err = d.Alloc(2)
	drivertest.ExpectError(t, err, nil)
	if context, mode := c.Get(d.api.GetCurrent), c.Get(d.api.ExchangeCaptureMode); context != found || mode != globalMode {
		t.Errorf("the thread is left with context %#x and capture mode %d", context, mode)
	}
	check(t, c.Finish())
}

func TestHotCallsAllocateNothing(t *testing.T) {
	if build, _ := debug.ReadBuildInfo(); slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector makes sync.Pool drop items")
	}
	d, err := fakeDevice(t)
	check(t, err)
	argument := []byte("argument")
	allocations := testing.AllocsPerRun(100, func() {
		_, idErr := d.CaptureID(9)
		_, doneErr := d.Done(1)
		check(t, errors.Join(idErr, doneErr, d.Launch(7, 3, 512, argument, 9), d.Record(1, 9), d.Follow(9, 1)))
	})
	if allocations != 0 {
		t.Errorf("%v allocations per round of calls", allocations)
	}
}
