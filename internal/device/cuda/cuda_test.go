package cuda

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
)

func withCompiler(t *testing.T) driver.Options {
	options := driver.Options{Compiler: os.Getenv("SHOAL_NVRTC"), CacheDir: t.TempDir()}
	_, err := wanted{"sm_90", 0}.find(options.Compiler)
	if err != nil && options.Compiler == "" {
		t.Skip(err)
	}
	check(t, err)
	return options
}

func TestCacheHitNeedsNoCompiler(t *testing.T) {
	options, module := withCompiler(t), drivertest.Module(t)
	cubin, log, err := Compile(module, "sm_90", options)
	check(t, err)
	if !bytes.HasPrefix(cubin, []byte("\x7fELF")) || !strings.Contains(log, "registers") {
		t.Fatalf("got %d bytes of code and the log %q", len(cubin), log)
	}

	options.Compiler = filepath.Join(t.TempDir(), "libnvrtc.so")
	cachedCubin, cachedLog, err := Compile(module, "sm_90", options)
	check(t, err)
	if !bytes.Equal(cachedCubin, cubin) || cachedLog != log {
		t.Error("the cache gave other code or another log")
	}
	_, _, err = Compile(module, "sm_80", options)
	drivertest.ExpectError(t, err, ErrNoCompiler)
}

func TestCompileErrors(t *testing.T) {
	options := withCompiler(t)
	_, _, err := Compile(drivertest.SourceModule(t, "\nint number = undeclared;"), "sm_90", options)
	drivertest.ExpectError(t, err, nil, "nvrtcCompileProgram", "test.cu(2)", "undeclared")
	_, _, err = Compile(drivertest.SourceModule(t, ""), "sm_999", options)
	drivertest.ExpectError(t, err, nil, "newer than this NVRTC")
	_, _, err = Compile(drivertest.SourceModule(t, ""), "compute_90", options)
	drivertest.ExpectError(t, err, nil, "no machine code")
}

func TestCompilerNewerThanTheDriverIsRefused(t *testing.T) {
	_, err := wanted{"sm_90", 11}.find(withCompiler(t).Compiler)
	drivertest.ExpectError(t, err, ErrNoCompiler, "the driver is for CUDA 11")
}

func TestMissingCompiler(t *testing.T) {
	folder := t.TempDir()
	_, err := wanted{"sm_90", 13}.find(filepath.Join(folder, "absent.so"))
	drivertest.ExpectError(t, err, ErrNoCompiler, "SHOAL_NVRTC", "absent.so")
	_, err = wanted{"sm_90", 12}.find(folder)
	drivertest.ExpectError(t, err, ErrNoCompiler, "pip install nvidia-cuda-nvrtc-cu12", folder)
	_, err = wanted{"sm_90", 13}.find("libc.so.6")
	drivertest.ExpectError(t, err, ErrNoCompiler, "has no nvrtcVersion")
}

func TestSearchCoversTheUsualInstallations(t *testing.T) {
	for variable, folder := range map[string]string{
		"CUDA_HOME":    "lib64",
		"CONDA_PREFIX": "targets/x86_64-linux/lib",
		"VIRTUAL_ENV":  "lib/python3.12/site-packages/nvidia/cu13/lib",
		"HOME":         ".local/lib/python3.10/site-packages/nvidia/cuda_nvrtc/lib",
		"PATH":         "../lib/python3/dist-packages/nvidia/cu13/lib",
	} {
		root := filepath.Join(t.TempDir(), "root")
		want := filepath.Join(root, folder)
		check(t, errors.Join(os.Mkdir(root, 0o700), os.MkdirAll(want, 0o700), os.WriteFile(root+"/python3", nil, 0o700)))
		t.Setenv(variable, root)
		if !slices.Contains(usualFolders(), want) {
			t.Errorf("the search misses $%s/%s", variable, folder)
		}
	}
}
