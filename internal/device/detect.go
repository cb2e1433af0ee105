package device

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/device/cuda"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/hip"
)

// candidate is a vendor's runtime, with its errors for not being installed and for showing no GPU.
type candidate struct {
	open             func() (driver.Driver, error)
	absent, noDevice error
}

var errNoRuntime = errors.New("install NVIDIA's driver (libcuda.so.1) or AMD's ROCm (libamdhip64.so); in a container, " +
	"pass the GPUs in (docker run --gpus all, or --device /dev/kfd --device /dev/dri)")

// detected prefers NVIDIA's GPUs, unless the application has loaded HIP.
var detected = sync.OnceValues(func() (driver.Driver, error) {
	candidates := []candidate{{cuda.Open, cuda.ErrNoDriver, cuda.ErrNoDevice}, {hip.Open, hip.ErrNoRuntime, hip.ErrNoDevice}}
	if hip.InUse() {
		slices.Reverse(candidates)
	}
	return detect(candidates)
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
