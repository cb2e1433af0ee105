package driverapi

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/dl"
)

func (d *Device) Load(modules []driver.Module, options driver.Options) ([][]driver.Kernel, error) {
	d.loading.Lock()
	defer d.loading.Unlock()

	keys, err := codecache.Each(modules, func(module driver.Module) (codecache.Key, error) {
		source, err := codecache.Read(module)
		return source.Key(), err
	})
	if err != nil {
		return nil, err
	}
	if err := d.loadModules(modules, keys, options); err != nil {
		return nil, err
	}
	kernels := make([][]driver.Kernel, len(modules))
	for i, module := range modules {
		if kernels[i], err = d.makeResident(d.modules[keys[i]], module.Kernels); err != nil {
			return nil, fmt.Errorf("loading %s: %w", module.Main, err)
		}
	}
	return kernels, nil
}

// refusals are both vendors' codes for an image that is invalid, for another GPU, or from too late a compiler.
var refusals = []int32{200, 209, 218, 222, 300, 303}

// loadModules loads those that the device lacks. Only the driver knows for sure which code it can load, so code from
// disk that it refuses gives way to the next candidate, and at last to the compiler.
func (d *Device) loadModules(modules []driver.Module, keys []codecache.Key, options driver.Options) error {
	var refused []codecache.Digest
	var refusal error
	for {
		var missing []driver.Module
		var missingKeys []codecache.Key
		for i, key := range keys {
			if _, loaded := d.modules[key]; !loaded && !slices.Contains(missingKeys, key) {
				missing, missingKeys = append(missing, modules[i]), append(missingKeys, key)
			}
		}
		if len(missing) == 0 {
			return nil
		}
		start := time.Now()
		entries, err := d.toolchain.provide(missing, options, refused)
		if err != nil {
			return errors.Join(refusal, err)
		}
		if options.Log != nil {
			options.Log.Info(fmt.Sprintf("Kernels for %s: %s, in %.3f s", d.info.Target, origins(entries), time.Since(start).Seconds()))
		}
		for i, entry := range entries {
			switch code, err := d.loadModule(missingKeys[i], entry.Code); {
			case err == nil:
			case entry.File == "" || !slices.Contains(refusals, code):
				return fmt.Errorf("loading %s: %w", missing[i].Main, err)
			default:
				refused, refusal = append(refused, entry.Digest), fmt.Errorf("the driver refused %s: %w", entry.File, err)
			}
		}
	}
}

// origins says how many of the entries came from where.
func origins(entries []codecache.Entry) string {
	counts := map[string]int{}
	for _, entry := range entries {
		if entry.File == "" {
			counts["compiled"]++
		} else {
			counts["read from "+filepath.Dir(entry.File)]++
		}
	}
	var parts []string
	for origin, count := range counts {
		parts = append(parts, fmt.Sprint(count, " modules ", origin))
	}
	slices.Sort(parts)
	return strings.Join(parts, ", ")
}

func (d *Device) loadModule(key codecache.Key, image []byte) (code int32, err error) {
	c := d.BindRelaxed()
	if c.Err == nil {
		code = int32(c.Call(d.api.ModuleLoadData, c.Out(0), c.Pin(image)))
		c.Err = d.api.Check(d.api.ModuleLoadData, code)
	}
	if c.Err == nil {
		if d.modules[key] = c.Word(0); d.info.Vendor == driver.AMD {
			d.images = append(d.images, image)
		}
	}
	return code, c.Finish()
}

func (d *Device) makeResident(module uintptr, names []string) ([]driver.Kernel, error) {
	c := d.BindRelaxed()
	kernels := make([]driver.Kernel, len(names))
	for i, name := range names {
		// Runtimes without FuncLoad load a kernel when it is looked up.
		function := c.Get(d.api.ModuleGetFunction, module, c.CString(name))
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
