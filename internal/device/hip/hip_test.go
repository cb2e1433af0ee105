package hip

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
	"github.com/shoal/shoal/internal/device/driverapi"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestMain(m *testing.M) {
	if rocm := os.Getenv("SHOAL_TEST_ROCM"); rocm != "" {
		_ = os.Setenv("ROCM_PATH", rocm)
	}
	os.Exit(m.Run())
}

// realRuntime has found every one of the driver's functions in AMD's library.
func realRuntime(t *testing.T) *runtime {
	r, err := findRuntime()
	if err != nil && os.Getenv("SHOAL_TEST_ROCM") == "" {
		t.Skip(err)
	}
	check(t, err)
	return r
}

func TestConformance(t *testing.T) {
	system, err := Open()
	if errors.Is(err, ErrNoRuntime) || errors.Is(err, ErrNoDevice) {
		t.Skip(err)
	}
	check(t, err)
	drivertest.Run(t, drivertest.Subject{Driver: system})
}

func TestRealRuntimeNamesTheErrorCodes(t *testing.T) {
	r := realRuntime(t)
	for code, name := range map[int32]string{
		errorInvalidValue: "hipErrorInvalidValue", errorOutOfMemory: "hipErrorOutOfMemory", errorNoDevice: "hipErrorNoDevice",
		errorInvalidDevicePointer: "hipErrorInvalidDevicePointer", errorIllegalAddress: "hipErrorIllegalAddress",
		errorPeerAlreadyEnabled: "hipErrorPeerAccessAlreadyEnabled", errorInvalidHandle: "hipErrorInvalidHandle",
		errorInvalidContext: "hipErrorInvalidContext", errorCaptureIsolation: "hipErrorStreamCaptureIsolation",
		driverapi.ErrorCaptureUnsupported: "hipErrorStreamCaptureUnsupported",
	} {
		gives(t, name)(r.explain(code).Name, nil)
	}
}

func TestTheLoadedRuntimeComesFirst(t *testing.T) {
	first := realRuntime(t)
	root := t.TempDir()
	check(t, errors.Join(os.Mkdir(root+"/lib", 0o700), os.WriteFile(root+"/lib/libamdhip64.so.7", []byte("damaged"), 0o600)))
	t.Setenv("ROCM_PATH", root)
	if second := realRuntime(t); !InUse() || second.MemAlloc != first.MemAlloc {
		t.Error("a second runtime was loaded")
	}
	_, err := firstOf(runtimeLibrary, []string{root + "/lib"}, loadRuntime)
	drivertest.ExpectError(t, err, nil, root+"/lib/libamdhip64.so.7")
	_, err = loadRuntime("libc.so.6")
	drivertest.ExpectError(t, err, nil, "too old", "has no hip")
}

func TestSearchCoversTheUsualInstallations(t *testing.T) {
	for variable, folder := range map[string]string{
		"ROCM_PATH":    "lib",
		"CONDA_PREFIX": "lib",
		"VIRTUAL_ENV":  "lib/python3.12/site-packages/torch/lib",
		"HOME":         ".local/lib/python3.10/site-packages/_rocm_sdk_core/lib",
	} {
		root := t.TempDir()
		want := filepath.Join(root, folder)
		check(t, os.MkdirAll(want, 0o700))
		t.Setenv(variable, root)
		if !slices.Contains(usualFolders(), want) {
			t.Errorf("the search misses $%s/%s", variable, folder)
		}
	}
}

func TestWhyNoDevice(t *testing.T) {
	t.Setenv("HIP_VISIBLE_DEVICES", "3")
	t.Setenv("ROCR_VISIBLE_DEVICES", "")
	drivertest.ExpectError(t, errors.New(whyNoDevice(unix.ENOENT)), nil, "--device /dev/kfd")
	drivertest.ExpectError(t, errors.New(whyNoDevice(unix.EACCES)), nil, "permission denied", "render")
	drivertest.ExpectError(t, errors.New(whyNoDevice(nil)), nil, `ROCR_VISIBLE_DEVICES="" and HIP_VISIBLE_DEVICES="3"`)
}

func TestCompileErrors(t *testing.T) {
	r, options := realRuntime(t), driver.Options{CacheDir: t.TempDir()}
	_, err := Compile(drivertest.SourceModule(t, "\nint number = undeclared;"), "gfx942", options)
	drivertest.ExpectError(t, err, nil, "hiprtcCompileProgram", "test.cu:2", "undeclared")
	_, err = Compile(drivertest.Module(t), "gfx999", options)
	drivertest.ExpectError(t, err, nil, "gfx999 is not supported")
	if r.version < rocm7 {
		_, err = Compile(drivertest.Module(t), "gfx950", options)
		drivertest.ExpectError(t, err, nil, "needs ROCm 7.0")
	}
}

// Go must keep its handlers: it preempts goroutines, and turns faults into panics, through them.
func TestCompilingLeavesSignalsAlone(t *testing.T) {
	handlers := func() (all [32][4]uint64) {
		for signal := 1; signal < len(all); signal++ {
			_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), 0, uintptr(unsafe.Pointer(&all[signal])), 8, 0, 0)
		}
		return all
	}
	before := handlers()
	realRuntime(t)
	_, err := Compile(drivertest.Module(t), "gfx942:sramecc+:xnack-", driver.Options{CacheDir: t.TempDir()})
	check(t, err)
	for signal, handler := range handlers() {
		if handler != before[signal] {
			t.Errorf("the handler of %v has changed", unix.Signal(signal))
		}
	}
}
