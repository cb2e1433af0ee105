package emulator

import (
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/dl"
)

// maxThreads matches the launch bounds in platform.cuh.
const maxThreads = 512

// Load ignores options.Compiler, which names a GPU compiler.
func (d *device) Load(modules []driver.Module, options driver.Options) ([][]driver.Kernel, error) {
	return codecache.Each(modules, func(module driver.Module) ([]driver.Kernel, error) {
		kernels, err := d.emulator.options.findKernels(module, options.CacheDir)
		if err != nil {
			return nil, err
		}
		return kernels, d.emulator.locked(func() error {
			for _, kernel := range kernels {
				d.kernels[kernel] = *(*int)(dl.Pointer(uintptr(kernel)))
			}
			return nil
		})
	})
}

// findKernels returns the addresses of their descriptors: Kernel in thread.h.
func (o *Options) findKernels(module driver.Module, cacheDir string) (kernels []driver.Kernel, err error) {
	if o.MachineCode != nil && o.Vendor == driver.AMD {
		return o.MachineCode(module)
	}
	library, err := buildKernels(module, *o, cacheDir)
	if err != nil {
		return nil, err
	}
	for _, name := range module.Kernels {
		descriptor, found := library.Lookup("emulated_" + name)
		if !found {
			return nil, fmt.Errorf("%s has no kernel %s", module.Main, name)
		}
		kernels = append(kernels, driver.Kernel(descriptor.Address))
	}
	return kernels, nil
}

func (d *device) Launch(kernel driver.Kernel, blocks, threads int, argument []byte, handle driver.Stream) error {
	return d.onStream(handle, func(s *stream) error {
		switch size, loaded := d.kernels[kernel]; {
		case !loaded:
			return errors.New("the launched kernel is not loaded on this device")
		case len(argument) != size || size > dl.StageBytes:
			return fmt.Errorf("the launch passes %d bytes; the kernel takes %d, and the limit is %d",
				len(argument), size, dl.StageBytes)
		case blocks < 1 || threads < 1 || threads > maxThreads:
			return fmt.Errorf("cannot launch %d blocks of %d threads", blocks, threads)
		}
		d.widestLaunch = max(d.widestLaunch, blocks)
		return s.enqueue(work{kernel: uintptr(kernel), blocks: uintptr(blocks), threads: uintptr(threads)}, argument, 0)
	})
}
