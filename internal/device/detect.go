// Package device finds the driver of this machine's GPUs. Its subpackages hold the interface that a vendor's runtime
// must have, the drivers, the cache of compiled kernels and the emulator.
package device

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"

	"github.com/shoal/shoal/internal/device/cuda"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/hip"
)

// candidate is a vendor's runtime, with its errors for not being installed and for showing no GPU.
type candidate struct {
	open             func() (driver.Driver, error)
	absent, noDevice error
	// inUse, if set, reports that the application has loaded the runtime, which then comes first.
	inUse func() bool
	// What to install, and the options that pass the GPUs into a container.
	software, docker string
}

// runtimes has one for each vendor, in the order of preference.
var runtimes = []candidate{
	{
		open: cuda.Open, absent: cuda.ErrNoDriver, noDevice: cuda.ErrNoDevice,
		software: "NVIDIA's driver (libcuda.so.1)", docker: "--gpus all",
	},
	{
		open: hip.Open, absent: hip.ErrNoRuntime, noDevice: hip.ErrNoDevice, inUse: hip.InUse,
		software: "AMD's ROCm (libamdhip64.so)", docker: "--device /dev/kfd --device /dev/dri",
	},
}

var errNoRuntime = func() error {
	var software, docker []string
	for _, c := range runtimes {
		software, docker = append(software, c.software), append(docker, c.docker)
	}
	return fmt.Errorf("install %s; in a container, pass the GPUs in (docker run %s)",
		strings.Join(software, " or "), strings.Join(docker, ", or "))
}()

// OpenDriver returns the driver of this machine's GPUs, whichever vendor made them. It looks for them once.
var OpenDriver = sync.OnceValues(func() (driver.Driver, error) {
	var loaded, others []candidate
	for _, c := range runtimes {
		if c.inUse != nil && c.inUse() {
			loaded = append(loaded, c)
		} else {
			others = append(others, c)
		}
	}
	return detect(slices.Concat(loaded, others))
})

// detect returns the first driver that has GPUs. Otherwise it reports only the most telling failure: a
// runtime that is broken, then one that shows no GPU, then one that cannot be loaded.
func detect(candidates []candidate) (driver.Driver, error) {
	var broken, empty, unloadable error
	for _, c := range candidates {
		switch d, err := c.open(); {
		case err == nil:
			return d, nil
		case errors.Is(err, c.noDevice):
			empty = cmp.Or(empty, err)
		case !errors.Is(err, c.absent):
			broken = cmp.Or(broken, err)
		case !errors.Is(err, fs.ErrNotExist):
			unloadable = cmp.Or(unloadable, err)
		}
	}
	if broken != nil {
		return nil, broken
	}
	return nil, fmt.Errorf("%w: %w", driver.ErrNoGPU, cmp.Or(empty, unloadable, errNoRuntime))
}
