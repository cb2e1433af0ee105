package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/device/driverapi"
)

// newestCUDA is where the search starts when no driver sets a limit.
const newestCUDA = 13

// find loads the library or searches the folder that the user chose, or else the usual places.
func (w wanted) find(chosen string) (*driverapi.Compiler, error) {
	if chosen == "" {
		return w.search(usualFolders())
	}
	if info, err := os.Stat(chosen); err == nil && info.IsDir() {
		compiler, err := w.search([]string{chosen})
		if err != nil {
			return nil, fmt.Errorf("SHOAL_NVRTC is %s: %w", chosen, err)
		}
		return compiler, nil
	}
	compiler, err := w.load(chosen)
	if err != nil {
		return nil, fmt.Errorf("%w: set SHOAL_NVRTC to the path of libnvrtc.so.%d, or unset it: %w", ErrNoCompiler, w.generation(), err)
	}
	return compiler, nil
}

func (w wanted) generation() int { return cmp.Or(w.maxGeneration, newestCUDA) }

// search returns the first library that will do, or says why each one that exists will not.
func (w wanted) search(folders []string) (*driverapi.Compiler, error) {
	var rejected []error
	for candidate := range candidates(folders, max(w.generation(), newestCUDA)) {
		compiler, err := w.load(candidate)
		if err == nil {
			return compiler, nil
		}
		if !strings.Contains(err.Error(), "No such file") {
			rejected = append(rejected, err)
		}
	}
	wheel := fmt.Sprintf("'nvidia-cuda-nvrtc==%d.*'", w.generation())
	if w.generation() == 12 {
		wheel = "nvidia-cuda-nvrtc-cu12"
	}
	if len(rejected) > 0 {
		wheel += " --upgrade"
	}
	missing := fmt.Errorf("%w: run pip install %s, install the CUDA toolkit, or set SHOAL_NVRTC to the path of libnvrtc.so.%d",
		ErrNoCompiler, wheel, w.generation())
	return nil, errors.Join(append([]error{missing}, rejected...)...)
}

// candidates lists each folder's libraries, newest first. The folder "" is the loader's path.
func candidates(folders []string, newest int) iter.Seq[string] {
	return func(yield func(string) bool) {
		for _, folder := range folders {
			for generation := newest; generation >= oldestCUDA; generation-- {
				name := fmt.Sprint("libnvrtc.so.", generation)
				if folder != "" {
					name = folder + "/" + name
				}
				if !yield(name) {
					return
				}
			}
		}
	}
}

func usualFolders() []string {
	toolkits := []string{os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH"), "/usr/local/cuda", os.Getenv("CONDA_PREFIX")}
	return slices.Concat([]string{""}, driverapi.Below(toolkits, "lib64", "lib", "targets/*/lib"),
		// The wheels' folder is cuda_nvrtc for CUDA 12, and cu13 for CUDA 13.
		driverapi.Below(driverapi.PythonPrefixes(),
			"lib*/python3*/*-packages/nvidia/cu[0-9]*/lib", "lib*/python3*/*-packages/nvidia/cuda_nvrtc/lib"))
}
