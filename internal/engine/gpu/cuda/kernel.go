package cuda

import (
	"fmt"

	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/engine/gpu/codecache"
	"github.com/shoal/shoal/internal/engine/gpu/driver"
)

func (d *device) Load(modules []driver.Module, options driver.Options) ([][]driver.Kernel, error) {
	d.loading.Lock()
	defer d.loading.Unlock()

	type image struct {
		key   codecache.Key
		cubin []byte // nil if the module is loaded already
	}
	images, err := codecache.Each(modules, func(module driver.Module) (image, error) {
		source, err := readSource(module, d.info.Target)
		if err != nil {
			return image{}, err
		}
		key := source.Key()
		if d.modules[key] != 0 {
			return image{key: key}, nil
		}
		entry, err := compileCached(source, options, d.system.generation)
		return image{key: key, cubin: entry.Code}, err
	})
	if err != nil {
		return nil, err
	}
	kernels := make([][]driver.Kernel, len(modules))
	for i, module := range modules {
		if kernels[i], err = d.makeResident(images[i].key, images[i].cubin, module.Kernels); err != nil {
			return nil, fmt.Errorf("loading %s: %w", module.Main, err)
		}
	}
	return kernels, nil
}

func (d *device) makeResident(key codecache.Key, cubin []byte, names []string) ([]driver.Kernel, error) {
	c := d.bindRelaxed()
	if d.modules[key] == 0 {
		module := c.get(d.api.moduleLoadData, c.Pin(cubin))
		if c.err != nil {
			return nil, c.finish()
		}
		d.modules[key] = module
	}
	kernels := make([]driver.Kernel, len(names))
	for i, name := range names {
		// Drivers without cuFuncLoad load a kernel when it is looked up.
		function := c.get(d.api.moduleGetFunction, d.modules[key], c.CString(name))
		if d.api.funcLoad.Address != 0 {
			c.do(d.api.funcLoad, function)
		}
		if c.err != nil {
			return nil, fmt.Errorf("kernel %s: %w", name, c.finish())
		}
		kernels[i] = driver.Kernel(function)
	}
	return kernels, c.finish()
}

func (d *device) Launch(kernel driver.Kernel, blocks, threads int, argument []byte, stream driver.Stream) error {
	if len(argument) > dl.StageBytes {
		return fmt.Errorf("a kernel's argument has %d bytes; the limit is %d", len(argument), dl.StageBytes)
	}
	const sharedBytes, extra = 0, 0
	c := d.bind()
	parameters := c.In(0, c.Stage(argument))
	c.do(d.api.launchKernel, uintptr(kernel), uintptr(blocks), 1, 1, uintptr(threads), 1, 1,
		sharedBytes, stream, parameters, extra)
	return c.finish()
}
