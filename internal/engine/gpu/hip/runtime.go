package hip

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/engine/gpu/driverapi"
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
func findRuntime() (*runtime, error) {
	if path := loadedRuntime(); path != "" {
		return loadRuntime(path)
	}
	return firstOf(runtimeLibrary, usualFolders(), loadRuntime, fmt.Errorf("%w (%s): %s", ErrNoRuntime, runtimeLibrary, adviceNewerROCm))
}

// usualFolders has "" for the loader's path.
func usualFolders() []string {
	return slices.Concat(
		driverapi.Below([]string{os.Getenv("ROCM_PATH"), os.Getenv("ROCM_HOME"), os.Getenv("HIP_PATH")}, "lib", "lib64"),
		[]string{""},
		driverapi.Below([]string{"/opt/rocm", os.Getenv("CONDA_PREFIX")}, "lib"),
		driverapi.Below(driverapi.PythonPrefixes(), "lib*/python3*/*-packages/_rocm_sdk_core/lib", "lib*/python3*/*-packages/torch/lib"))
}

// firstOf returns the first copy of a library that loads. Otherwise its error is missing, and says why
// the copies that exist did not.
func firstOf[T any](library string, folders []string, load func(path string) (*T, error), missing error) (*T, error) {
	for _, folder := range folders {
		for _, suffix := range suffixes {
			path := filepath.Join(folder, library+suffix)
			loaded, err := load(path)
			if err == nil {
				return loaded, nil
			}
			if !strings.Contains(err.Error(), path+": cannot open shared object file: No such file") {
				missing = errors.Join(missing, err)
			}
		}
	}
	return nil, missing
}

func loadRuntime(path string) (*runtime, error) {
	library, err := dl.Open(path)
	if err != nil {
		return nil, err
	}
	r := new(runtime)
	r.ZeroIsContext = true
	if err := r.Bind(library, r.symbols(), r.explain); err != nil {
		return nil, fmt.Errorf("the HIP runtime is too old: %s: %w", adviceNewerROCm, err)
	}
	c := r.Begin()
	r.version = version(c.Get(r.runtimeGetVersion))
	return r, c.Finish()
}
