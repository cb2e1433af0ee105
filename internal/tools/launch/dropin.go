package launch

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	ncclFile = "libnccl.so.2"
	rcclFile = "librccl.so.1"
	coreFile = "libshoal-core.so"
)

// DropIn returns the variables under which programs get Shoal for NCCL and RCCL. The libraries are in the
// folder lib beside the executable's own, as in a build, an installed tree and the Python package.
// If cleanup is not nil, call it when the programs have ended.
func DropIn(executable string) (env []string, cleanup func() error, err error) {
	if executable, err = filepath.EvalSymlinks(executable); err != nil {
		return nil, nil, err
	}
	dir := filepath.Join(filepath.Dir(executable), "..", "lib")
	for _, name := range []string{coreFile, ncclFile, rcclFile} {
		if _, err := os.Stat(filepath.Join(dir, name)); err != nil {
			return nil, nil, fmt.Errorf("there is no %s in %s: run make and use build/bin/shoal, or keep the bin and lib "+
				"folders of an installed tree together", name, dir)
		}
	}
	if strings.ContainsAny(dir, " :;") { // the loader's lists have no way to quote these
		if dir, cleanup, err = plainName(dir); err != nil {
			return nil, nil, err
		}
	}
	libraries := []string{filepath.Join(dir, ncclFile), filepath.Join(dir, rcclFile)}
	if _, err := os.Stat("/dev/kfd"); err == nil {
		slices.Reverse(libraries)
	}
	return []string{
		// Only preloading outranks the RPATH of PyTorch's wheels and the absolute path that CuPy opens.
		preload(libraries),
		prepend("LD_LIBRARY_PATH", ":", dir),
		"VLLM_NCCL_SO_PATH=" + libraries[0],
	}, cleanup, nil
}

// preload puts the libraries after those that are preloaded already, since sanitisers insist on coming first.
// Any other NCCL is dropped.
func preload(libraries []string) string {
	earlier := strings.FieldsFunc(os.Getenv("LD_PRELOAD"), func(r rune) bool { return r == ':' || r == ' ' })
	earlier = slices.DeleteFunc(earlier, func(path string) bool {
		name, _, _ := strings.Cut(filepath.Base(path), ".")
		return name == "libnccl" || name == "librccl"
	})
	return "LD_PRELOAD=" + strings.Join(append(earlier, libraries...), ":")
}

func plainName(dir string) (link string, remove func() error, err error) {
	parent, err := os.MkdirTemp("/tmp", "shoal-lib")
	if err == nil {
		link = filepath.Join(parent, "lib")
		err = os.Symlink(dir, link)
	}
	if err != nil {
		return "", nil, fmt.Errorf("LD_PRELOAD cannot name %q, and a link to it failed: %w; move Shoal to a path "+
			"without blanks or colons", dir, err)
	}
	return link, func() error { return os.RemoveAll(parent) }, nil
}
