package driverapi

import (
	"fmt"

	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/dl"
)

func (d *Device) Load(modules []driver.Module, options driver.Options) ([][]driver.Kernel, error) {
	d.loading.Lock()
	defer d.loading.Unlock()

	type image struct {
		key  codecache.Key
		code []byte // nil if the module is loaded already
	}
	images, err := codecache.Each(modules, func(module driver.Module) (image, error) {
		source, err := codecache.Read(module, d.toolchain.Flags...)
		if err != nil {
			return image{}, err
		}
		key := source.Key()
		if d.modules[key] != 0 {
			return image{key: key}, nil
		}
		entry, err := d.toolchain.build(source, options)
		return image{key: key, code: entry.Code}, err
	})
	if err != nil {
		return nil, err
	}
	kernels := make([][]driver.Kernel, len(modules))
	for i, module := range modules {
		if kernels[i], err = d.makeResident(images[i].key, images[i].code, module.Kernels); err != nil {
			return nil, fmt.Errorf("loading %s: %w", module.Main, err)
		}
	}
	return kernels, nil
}

func (d *Device) makeResident(key codecache.Key, code []byte, names []string) ([]driver.Kernel, error) {
	c := d.BindRelaxed()
	if d.modules[key] == 0 {
		module := c.Get(d.api.ModuleLoadData, c.Pin(code))
		if c.Err != nil {
			return nil, c.Finish()
		}
		if d.modules[key] = module; d.info.Vendor == driver.AMD {
			d.images = append(d.images, code)
		}
	}
	kernels := make([]driver.Kernel, len(names))
	for i, name := range names {
		// Runtimes without FuncLoad load a kernel when it is looked up.
		function := c.Get(d.api.ModuleGetFunction, d.modules[key], c.CString(name))
		if d.api.FuncLoad.Address != 0 {
			c.Do(d.api.FuncLoad, function)
		}
		if c.Err != nil {
			return nil, fmt.Errorf("kernel %s: %w", name, c.Finish())
		}
		kernels[i] = driver.Kernel(function)
	}
	return kernels, c.Finish()
}

func (d *Device) Launch(kernel driver.Kernel, blocks, threads int, argument []byte, stream driver.Stream) error {
	if len(argument) > dl.StageBytes {
		return fmt.Errorf("a kernel's argument has %d bytes; the limit is %d", len(argument), dl.StageBytes)
	}
	const sharedBytes, extra = 0, 0
	c := d.Bind()
	parameters := c.In(0, c.Stage(argument))
	c.Do(d.api.LaunchKernel, uintptr(kernel), uintptr(blocks), 1, 1, uintptr(threads), 1, 1,
		sharedBytes, stream, parameters, extra)
	return c.Finish()
}
