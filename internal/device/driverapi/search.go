package driverapi

import (
	"os"
	"os/exec"
	"path/filepath"
)

// Below returns what matches the patterns under each root. Roots come from the environment, so those
// that are empty or relative are left out.
func Below(roots []string, patterns ...string) (paths []string) {
	for _, root := range roots {
		if !filepath.IsAbs(root) {
			continue
		}
		for _, pattern := range patterns {
			matches, _ := filepath.Glob(filepath.Join(root, pattern))
			paths = append(paths, matches...)
		}
	}
	return paths
}

// PythonPrefixes guesses where pip installs, without the cost of starting Python.
func PythonPrefixes() []string {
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
