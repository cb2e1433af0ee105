package hip

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
)

const runtimeLibrary = "libamdhip64.so"

// suffixes end the names of ROCm's libraries, newest first. PyTorch's copies have none.
var suffixes = []string{".7", ".6", ""}

// version is a release of ROCm, as HIP_VERSION encodes it.
type version int

const (
	rocm6 version = 60000000
	rocm7 version = 70000000
)

func (v version) major() int     { return int(v) / 10000000 }
func (v version) String() string { return fmt.Sprintf("%d.%d", v.major(), v/100000%100) }

// runtime is a loaded HIP library. It may have no GPU.
type runtime struct {
	api
	version version
}

// InUse reports whether the process has loaded a HIP runtime, as one that uses AMD GPUs has.
func InUse() bool { return loadedRuntime() != "" }

func loadedRuntime() string {
	maps, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		if _, path, found := strings.Cut(strings.TrimSpace(line), " /"); found && strings.HasPrefix(filepath.Base(path), runtimeLibrary) {
			return "/" + path
		}
	}
	return ""
}

// findRuntime prefers the one that the process has loaded: a second would know none of its streams or memory.
func findRuntime() (r *runtime, err error) {
	if path := loadedRuntime(); path != "" {
		r, err = loadRuntime(path)
	} else {
		r, err = firstOf(runtimeLibrary, usualFolders(), loadRuntime)
	}
	if err != nil {
		return nil, fmt.Errorf("%w (%s: %w): %s", ErrNoRuntime, runtimeLibrary, err, adviceNewerROCm)
	}
	return r, nil
}

// usualFolders has "" for the loader's path.
func usualFolders() []string {
	return slices.Concat(
		driverapi.Below([]string{os.Getenv("ROCM_PATH"), os.Getenv("ROCM_HOME"), os.Getenv("HIP_PATH")}, "lib", "lib64"),
		[]string{""},
		driverapi.Below([]string{"/opt/rocm", os.Getenv("CONDA_PREFIX")}, "lib"),
		driverapi.Below(driverapi.PythonPrefixes(), "lib*/python3*/*-packages/_rocm_sdk_core/lib", "lib*/python3*/*-packages/torch/lib"))
}

// firstOf returns the first copy of a library that loads. Otherwise it says why the first that exists did
// not, or returns fs.ErrNotExist.
func firstOf[T any](library string, folders []string, load func(path string) (*T, error)) (*T, error) {
	var reason error
	for _, folder := range folders {
		for _, suffix := range suffixes {
			path := filepath.Join(folder, library+suffix)
			loaded, err := load(path)
			if err == nil {
				return loaded, nil
			}
			if !errors.Is(err, fs.ErrNotExist) {
				reason = cmp.Or(reason, err)
			}
		}
	}
	return nil, cmp.Or(reason, fs.ErrNotExist)
}

func loadRuntime(path string) (*runtime, error) {
	library, err := dl.Open(path)
	if err != nil {
		return nil, err
	}
	r := new(runtime)
	if err := r.Bind(library, r.symbols(), r.explain); err != nil {
		first, _, _ := strings.Cut(err.Error(), "\n")
		return nil, fmt.Errorf("too old: %s", first)
	}
	r.systemGetInfo, _ = library.Lookup("hsa_system_get_info")
	r.exportDmaBuf, _ = library.Lookup("hsa_amd_portable_export_dmabuf")
	c := r.Begin()
	r.version = version(c.Get(r.runtimeGetVersion))
	return r, c.Finish()
}
