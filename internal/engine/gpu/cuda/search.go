package cuda

import (
	"errors"
	"fmt"
	"iter"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// newestCUDA is where the search starts when no driver sets a limit.
const newestCUDA = 13

// findNVRTC loads the library or searches the folder that the user chose, or else the usual places.
func findNVRTC(chosen string, maxGeneration int) (*nvrtc, error) {
	generation := maxGeneration
	if generation == 0 {
		generation = newestCUDA
	}
	folders := usualFolders()
	if chosen != "" {
		if info, err := os.Stat(chosen); err != nil || !info.IsDir() {
			compiler, err := loadNVRTC(chosen, maxGeneration)
			if err != nil {
				return nil, fmt.Errorf("%w: set SHOAL_NVRTC to the path of libnvrtc.so.%d, or unset it: %w",
					ErrNoCompiler, generation, err)
			}
			return compiler, nil
		}
		folders = []string{chosen}
	}

	var rejected []error
	for candidate := range candidates(folders, max(generation, newestCUDA)) {
		compiler, err := loadNVRTC(candidate, maxGeneration)
		if err == nil {
			return compiler, nil
		}
		if !strings.Contains(err.Error(), "No such file") {
			rejected = append(rejected, err)
		}
	}
	wheel := fmt.Sprintf("'nvidia-cuda-nvrtc==%d.*'", generation)
	if generation == 12 {
		wheel = "nvidia-cuda-nvrtc-cu12"
	}
	missing := fmt.Errorf("%w: run pip install %s, install the CUDA toolkit, or set SHOAL_NVRTC to the path of libnvrtc.so.%d",
		ErrNoCompiler, wheel, generation)
	if chosen != "" {
		missing = fmt.Errorf("%w (it is now %s)", missing, chosen)
	}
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
	folders := []string{""}
	add := func(root string, patterns ...string) {
		if !filepath.IsAbs(root) {
			return
		}
		for _, pattern := range patterns {
			matches, _ := filepath.Glob(filepath.Join(root, pattern))
			folders = append(folders, matches...)
		}
	}
	for _, toolkit := range []string{os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH"), "/usr/local/cuda", os.Getenv("CONDA_PREFIX")} {
		add(toolkit, "lib64", "lib", "targets/*/lib")
	}
	for _, prefix := range pythonPrefixes() {
		// The wheels' folder is cuda_nvrtc for CUDA 12, and cu13 for CUDA 13.
		add(prefix, "lib*/python3*/*-packages/nvidia/cu[0-9]*/lib", "lib*/python3*/*-packages/nvidia/cuda_nvrtc/lib")
	}
	return folders
}

// pythonPrefixes guesses where pip installs, without the cost of starting Python.
func pythonPrefixes() []string {
	prefixes := []string{os.Getenv("VIRTUAL_ENV"), os.Getenv("CONDA_PREFIX")}
	for _, name := range []string{"python3", "python"} {
		program, err := exec.LookPath(name)
		if err != nil {
			continue
		}
		prefixes = append(prefixes, filepath.Dir(filepath.Dir(program)))
		if target, err := filepath.EvalSymlinks(program); err == nil {
			prefixes = append(prefixes, filepath.Dir(filepath.Dir(target)))
		}
	}
	if home, err := os.UserHomeDir(); err == nil {
		prefixes = append(prefixes, filepath.Join(home, ".local"))
	}
	return append(prefixes, "/usr/local")
}
