package emulator

import (
	"cmp"
	"embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/dl"
)

//go:embed native
var native embed.FS

var (
	commonFlags = []string{
		"-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-rtti",
		// Both would object to the switching of stacks.
		"-U_FORTIFY_SOURCE", "-fcf-protection=none",
		// Keeps the architectures apart in a shared cache.
		"-DSHOAL_HOST_" + runtime.GOARCH,
	}
	runtimeFlags = slices.Concat(commonFlags, []string{"-O2", "-pthread"})
	kernelFlags  = slices.Concat(commonFlags, []string{
		"-O1", "-ffp-contract=off", "-fno-math-errno", "-fno-exceptions", "-fstack-clash-protection", `-DSHOAL_PLATFORM="host_platform.h"`,
		// host_platform.h has the sanitizer's handler, so its library is left out.
		"-fsanitize=alignment", "-nodefaultlibs",
	})
)

func buildRuntime() (*dl.Library, error) {
	source, err := codecache.Read(driver.Module{Files: native, Main: "native/runtime.cc"}, runtimeFlags...)
	if err != nil {
		return nil, err
	}
	return build(source, "")
}

// BuildExtension compiles and loads a library that uses the runtime through thread.h.
func BuildExtension(module driver.Module, flags ...string) (*dl.Library, error) {
	source, err := codecache.Read(module, slices.Concat(runtimeFlags, flags)...)
	if err == nil {
		err = addHeaders(&source, "thread.h")
	}
	if err != nil {
		return nil, err
	}
	return build(source, "")
}

func addHeaders(source *codecache.Source, names ...string) error {
	for _, name := range names {
		text, err := native.ReadFile("native/" + name)
		if err != nil {
			return err
		}
		source.Headers = append(source.Headers, codecache.File{Name: name, Text: text})
	}
	return nil
}

func buildKernels(module driver.Module, o Options, cacheDir string) (*dl.Library, error) {
	module.Defines = slices.Concat(module.Defines, o.Defines,
		[]string{fmt.Sprint("SHOAL_WARP=", o.Vendor.Lanes()), fmt.Sprint("SHOAL_LINE_BYTES=", o.Vendor.LineBytes())})
	source, err := codecache.Read(module, kernelFlags...)
	if err == nil {
		err = addHeaders(&source, "host_platform.h", "thread.h")
	}
	if err != nil {
		return nil, err
	}
	if o.Rewrite != nil && (o.RewriteOnly == "" || o.RewriteOnly == module.Main || slices.Contains(module.Defines, o.RewriteOnly)) {
		files := source.Files()
		for i, file := range files {
			files[i].Text = o.Rewrite(file.Name, file.Text)
		}
		source.Main, source.Headers = files[0], files[1:]
	}
	return build(source, cacheDir)
}

// libraries maps a codecache.Key to the function that builds and loads it once per process.
var libraries sync.Map

func build(source codecache.Source, cacheDir string) (*dl.Library, error) {
	key := source.Key()
	once, _ := libraries.LoadOrStore(key, sync.OnceValues(func() (*dl.Library, error) {
		entry, err := codecache.Cache{Dir: cacheDir}.Get(key, func() (codecache.Entry, error) { return compile(source) })
		if err != nil {
			return nil, err
		}
		return loadImage(entry.Code)
	}))
	return once.(func() (*dl.Library, error))()
}

func compile(source codecache.Source) (codecache.Entry, error) {
	compiler := strings.Fields(cmp.Or(strings.TrimSpace(os.Getenv("CXX")), "g++"))
	if _, err := exec.LookPath(compiler[0]); err != nil {
		return codecache.Entry{}, fmt.Errorf("the GPU emulator needs a C++ compiler: install g++, or set CXX: %w", err)
	}
	folder, err := os.MkdirTemp("", "shoal-emulator-")
	if err != nil {
		return codecache.Entry{}, err
	}
	defer func() { _ = os.RemoveAll(folder) }()
	for _, file := range source.Files() {
		if err := os.WriteFile(filepath.Join(folder, file.Name), file.Text, 0o600); err != nil {
			return codecache.Entry{}, err
		}
	}
	const output = "module.so"
	arguments := slices.Concat(compiler[1:], source.Flags, []string{"-o", output, "-x", "c++", source.Main.Name, "-lc", "-lgcc"})
	command := exec.Command(compiler[0], arguments...)
	command.Dir = folder
	if log, err := command.CombinedOutput(); err != nil {
		return codecache.Entry{}, fmt.Errorf("compiling %s for the emulator: %w\n%s", source.Main.Name, err, log)
	}
	code, err := os.ReadFile(filepath.Join(folder, output))
	return codecache.Entry{Code: code}, err
}

// loadImage never closes its file: the loader would take a reused name for the same library.
func loadImage(code []byte) (*dl.Library, error) {
	file, err := memoryFile(code)
	if err != nil {
		return nil, err
	}
	return dl.Open(fmt.Sprint("/proc/self/fd/", file))
}

func memoryFile(content []byte) (int, error) {
	file, err := unix.MemfdCreate("shoal-emulator", unix.MFD_CLOEXEC)
	for err == nil && len(content) > 0 {
		var written int
		if written, err = unix.Write(file, content); err == nil {
			content = content[written:]
		}
	}
	return file, os.NewSyscallError("filling a memory file", err)
}
