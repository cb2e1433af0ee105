// Package cdna runs the machine code that AMD's compilers emit for the kernels, inside the emulator. It is for tests
// only, and needs what .ci/install hip provides.
//
// It reads an object's disassembly, so it needs no decoder. One fiber runs the 64 lanes of a wave in lockstep, and
// streams, graphs, memory and the random scheduler are the emulator's. native/caches.h has the memory model.
//
// To add an opcode, give it a line in native/integers.h, floats.h or scalar.h. Its operands' types follow from the
// parameters of its function. statement.go reads modifiers.
package cdna

import (
	"embed"
	"errors"
	"fmt"
	"sync"

	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/dl"
)

//go:embed native
var native embed.FS

// exports are the functions of native/interpreter.cc.
var exports struct{ opcode, kernel dl.Func }

var buildInterpreter = sync.OnceValue(func() error {
	library, err := emulator.BuildExtension(driver.Module{Files: native, Main: "native/interpreter.cc"}, "-std=c++20", "-ffp-contract=off")
	if err != nil {
		return err
	}
	return library.Bind(map[string]*dl.Func{"cdna_opcode": &exports.opcode, "cdna_kernel": &exports.kernel})
})

// findOpcode gives zero for a name that the interpreter lacks.
func findOpcode(name string) opcode {
	frame := dl.NewFrame()
	defer frame.Release()
	if found := frame.Call(exports.opcode, frame.Stage(append([]byte(name), 0))); found != 0 {
		return *(*opcode)(dl.Pointer(found))
	}
	return opcode{}
}

// Loader gives an emulator its kernels as machine code: pass its Load as emulator.Options.MachineCode. It must be
// kept for as long as they run, which those options do.
type Loader struct {
	// Architecture is gfx90a, gfx942 or gfx950.
	Architecture string
	// Rewrite, if set, is given each module's listing, so that a test can plant a fault without compiling.
	Rewrite func(listing string) string
	// CoverageDir, if set, is a folder in which several processes mark the instructions that have run.
	CoverageDir string

	// modules maps a codecache.Key to the function that loads it once.
	modules sync.Map
}

// Load fails for a module with an opcode or a modifier that the interpreter lacks, and names them all.
func (l *Loader) Load(source driver.Module) ([]driver.Kernel, error) {
	m, err := l.load(source)
	if err != nil {
		return nil, err
	}
	kernels := make([]driver.Kernel, len(source.Kernels))
	for i, name := range source.Kernels {
		if kernels[i] = m.kernels[name]; kernels[i] == 0 {
			return nil, fmt.Errorf("%s has no kernel %s", source.Main, name)
		}
	}
	return kernels, nil
}

func (l *Loader) load(source driver.Module) (*module, error) {
	text, err := codecache.Read(source, l.Architecture)
	if err != nil {
		return nil, err
	}
	key := text.Key()
	once, _ := l.modules.LoadOrStore(key, sync.OnceValues(func() (*module, error) { return l.build(source, key) }))
	m, err := once.(func() (*module, error))()
	if err != nil {
		return nil, fmt.Errorf("%s for %s: %w", source.Main, l.Architecture, err)
	}
	return m, nil
}

func (l *Loader) build(source driver.Module, key codecache.Key) (*module, error) {
	object, err := Compile(source, l.Architecture)
	if err := errors.Join(err, buildInterpreter()); err != nil {
		return nil, err
	}
	m, t := new(module), targets[l.Architecture]
	if err := m.readObject(object.Code); err != nil {
		return nil, err
	}
	if l.Rewrite != nil {
		object.Listing = l.Rewrite(object.Listing)
	}
	if err := m.readListing(object.Listing, t); err != nil {
		return nil, err
	}
	if m.ran, err = l.newMarks(key, len(m.instructions)); err != nil {
		return nil, err
	}
	m.program = program{addressOf(m.instructions), uintptr(len(m.instructions)), addressOf(m.ran), addressOf(m.image), t.tickNanoseconds}
	return m, m.readKernels(object.Notes)
}
