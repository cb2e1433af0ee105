package driverapi

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/driver"
)

// Toolchain provides the code of modules for one target.
type Toolchain struct {
	// Target is what is compiled for. Family is a more general target, whose code is used too if it is found on disk.
	Target, Family string
	// Flags names a target in full. The flags are part of the cache's key.
	Flags func(target string) []string
	// MaxGeneration, unless zero, is the latest major version of the compiler whose code can be loaded.
	MaxGeneration int
	// Find is given driver.Options.Compiler. It is called only for what is not on disk.
	Find func(chosen string) (*Compiler, error)
}

// Compile builds a module, or finds it on disk.
func (t Toolchain) Compile(module driver.Module, options driver.Options) (codecache.Entry, error) {
	entries, err := t.provide([]driver.Module{module}, options, nil)
	return entries[0], err
}

// provide is Compile for several modules, side by side. Processes that want the same ones share the work: each first
// compiles those that no other has begun, and only then waits for the rest.
func (t Toolchain) provide(modules []driver.Module, options driver.Options, refused []codecache.Digest) ([]codecache.Entry, error) {
	cache := t.cache(options, refused)
	findCompiler := sync.OnceValues(func() (*Compiler, error) { return t.Find(options.Compiler) })
	get := func(module driver.Module, get func(codecache.Key, func() (codecache.Entry, error)) (codecache.Entry, error)) (codecache.Entry, error) {
		source, err := codecache.Read(module, t.Flags(t.Target)...)
		if err != nil {
			return codecache.Entry{}, err
		}
		return get(source.Key(), func() (codecache.Entry, error) {
			compiler, err := findCompiler()
			if err != nil {
				return codecache.Entry{}, fmt.Errorf("%s is not compiled for %s yet, or its file is damaged: %w", module.Main, t.Target, err)
			}
			return compiler.compile(source)
		})
	}
	entries, err := codecache.Each(modules, func(module driver.Module) (codecache.Entry, error) {
		if code, found := t.stored(module, cache); found {
			return code.Entry, nil
		}
		entry, err := get(module, cache.Try)
		if errors.Is(err, codecache.ErrBusy) {
			err = nil
		}
		return entry, err
	})
	var busy []driver.Module
	for i, module := range modules {
		if err == nil && entries[i].Code == nil {
			busy = append(busy, module)
		}
	}
	if len(busy) == 0 {
		return entries, err
	}
	awaited, err := codecache.Each(busy, func(module driver.Module) (codecache.Entry, error) { return get(module, cache.Get) })
	for i := range entries {
		if entries[i].Code == nil {
			entries[i], awaited = awaited[0], awaited[1:]
		}
	}
	return entries, err
}

func (t Toolchain) cache(options driver.Options, refused []codecache.Digest) codecache.Cache {
	return codecache.Cache{
		Dir: options.CacheDir, Carried: codecache.Carried(), Target: t.Target, MaxGeneration: t.MaxGeneration, Refused: refused,
	}
}

// storedCode is an entry, with the cache and the key under which it was found.
type storedCode struct {
	codecache.Entry
	cache codecache.Cache
	key   codecache.Key
}

// stored finds a module's code for the target, or else for its family.
func (t Toolchain) stored(module driver.Module, cache codecache.Cache) (storedCode, bool) {
	for _, cache.Target = range []string{t.Target, t.Family} {
		if source, err := codecache.Read(module, t.Flags(cache.Target)...); err == nil {
			if entry, found := cache.Find(source.Key()); found {
				return storedCode{entry, cache, source.Key()}, true
			}
		}
	}
	return storedCode{}, false
}

// Precompile puts the code of the modules in options.CacheDir, and says what it did. What another generation of the
// compiler has put there stays, so one folder can serve the drivers of both.
func (t Toolchain) Precompile(modules []driver.Module, options driver.Options) (summary string, err error) {
	cache := t.cache(options, nil)
	compiler, err := t.Find(options.Compiler)
	if err != nil {
		return t.copyStored(modules, cache, err)
	}
	var compiled atomic.Int32
	_, err = codecache.Each(modules, func(module driver.Module) (none struct{}, err error) {
		source, err := codecache.Read(module, t.Flags(t.Target)...)
		if err != nil || cache.Has(source.Key(), compiler.Generation) {
			return none, err
		}
		entry, err := compiler.compile(source)
		if err != nil {
			return none, err
		}
		compiled.Add(1)
		return none, cache.Put(source.Key(), entry)
	})
	if compiled.Load() == 0 {
		return "already compiled", err
	}
	return fmt.Sprintf("compiled %d modules with %s", compiled.Load(), compiler.Name), err
}

// copyStored is Precompile on a machine without a compiler, where other folders may have the code.
func (t Toolchain) copyStored(modules []driver.Module, cache codecache.Cache, noCompiler error) (summary string, err error) {
	for _, module := range modules {
		code, found := t.stored(module, cache)
		if !found {
			return "", noCompiler
		}
		if !code.cache.Has(code.key, code.Generation) {
			err = errors.Join(err, code.cache.Put(code.key, code.Entry))
		}
	}
	return "already compiled", err
}
