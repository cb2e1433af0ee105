package codecache

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Carried returns the folder for the compiled kernels of the installation that this code runs from: lib/shoal-kernels in
// an archive, a wheel or a build. A Go program that imports Shoal is part of none, and gets "".
var Carried = sync.OnceValue(func() string { return carriedBy(ownFile()) })

func carriedBy(file string) string {
	const name = "shoal-kernels"
	switch folder := filepath.Dir(file); {
	case filepath.Base(file) == "libshoal-core.so":
		return filepath.Join(folder, name)
	case strings.HasSuffix(file, "/bin/shoal"):
		if _, err := os.Stat(filepath.Join(folder, "../lib/libshoal-core.so")); err == nil {
			return filepath.Join(folder, "../lib", name)
		}
	}
	return ""
}

// ownFile returns the program or library that holds this code. Unlike the loader's name for it, this one is absolute
// and has no links.
func ownFile() string {
	here := reflect.ValueOf(carriedBy).Pointer()
	maps, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		var start, end uintptr
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err == nil && start <= here && here < end {
			_, path, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " /")
			return "/" + strings.TrimSuffix(path, " (deleted)")
		}
	}
	return ""
}

// spare returns this user's folder among the temporary files, or "" if it is missing or others could put code there.
func spare(create bool) string {
	folder := filepath.Join(os.TempDir(), fmt.Sprint("shoal-", os.Getuid()))
	if create {
		_ = os.Mkdir(folder, 0o700)
	}
	var found unix.Stat_t
	if unix.Lstat(folder, &found) != nil || int(found.Uid) != os.Getuid() || found.Mode&0o022 != 0 {
		return ""
	}
	return filepath.Join(folder, "kernels")
}
