package hip

import (
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
)

const compilerLibrary = "libhiprtc.so"

// architectures lists those that platform.cuh is written for.
var architectures = map[string]struct {
	since version
	fnuz  bool
}{
	"gfx90a": {since: rocm6},
	"gfx942": {since: rocm6, fnuz: true},
	"gfx950": {since: rocm7},
}

var features = regexp.MustCompile(`^(:sramecc[+-])?(:xnack[+-])?$`)

// architectureOf drops the features from a target such as gfx942:sramecc+:xnack-.
func architectureOf(target string) string {
	name, _, _ := strings.Cut(target, ":")
	return name
}

// checkTarget must come before hipRTC, which ends the process when given a target that it does not know.
func (r *runtime) checkTarget(target string) error {
	name := architectureOf(target)
	switch architecture, known := architectures[name]; {
	case !known:
		return fmt.Errorf("%s is not supported: use an Instinct MI200, MI300 or MI350 (gfx90a, gfx942, gfx950), or host memory", name)
	case !features.MatchString(target[len(name):]):
		return fmt.Errorf("%s is not a target: write %s, or %[2]s:sramecc+:xnack- with the signs that rocminfo shows", target, name)
	case r.version < architecture.since:
		return fmt.Errorf("%s needs ROCm %v or later, and this is %v: install it, and point ROCM_PATH to it", name, architecture.since, r.version)
	}
	return nil
}

// UsualTargets are those that a release carries kernels for: each architecture with its default features, which is the
// code that the tests interpret. Code for a name without features would run under any of them.
var UsualTargets = func() (targets []string) {
	for _, name := range slices.Sorted(maps.Keys(architectures)) {
		targets = append(targets, name+":sramecc+:xnack-")
	}
	return targets
}()

// Toolchain returns that of a target such as gfx942. It needs ROCm, but no GPU.
func Toolchain(target string) (driverapi.Toolchain, error) {
	r, err := findRuntime()
	if err != nil {
		return driverapi.Toolchain{}, err
	}
	return r.toolchain(target), r.checkTarget(target)
}

// Compile builds a module for a target, or finds it on disk.
func Compile(m driver.Module, target string, o driver.Options) (code []byte, err error) {
	tools, err := Toolchain(target)
	if err != nil {
		return nil, err
	}
	entry, err := tools.Compile(m, o)
	return entry.Code, err
}

// CompilerFlags returns those with which the kernels are compiled for a target.
func CompilerFlags(target string) []string {
	return []string{
		"--offload-arch=" + target, "-std=c++17", "-O3",
		// Later compilers default to a format that the first releases of ROCm 6 cannot load.
		"-mcode-object-version=5",
		"-ffp-contract=off", "-fno-gpu-flush-denormals-to-zero", "-fhip-fp32-correctly-rounded-divide-sqrt",
		// The kernels view records and packs through several types.
		"-fno-strict-aliasing",
	}
}

// toolchain ignores driver.Options.Compiler, which names NVRTC. hipRTC comes with the runtime.
func (r *runtime) toolchain(target string) driverapi.Toolchain {
	return driverapi.Toolchain{
		Target: target, Family: architectureOf(target), Flags: CompilerFlags,
		MaxGeneration: r.version.major(),
		Find:          func(string) (*driverapi.Compiler, error) { return r.findCompiler() },
	}
}

func (r *runtime) findCompiler() (*driverapi.Compiler, error) {
	folder := filepath.Dir(r.runtimeGetVersion.File())
	compiler, err := firstOf(compilerLibrary, []string{folder}, r.loadCompiler)
	if err != nil {
		return nil, fmt.Errorf("%w (%w): restore %s in %s, which comes with HIP", ErrNoCompiler, err, compilerLibrary, folder)
	}
	return compiler, nil
}

func (r *runtime) loadCompiler(path string) (*driverapi.Compiler, error) {
	library, err := dl.Open(path)
	if err != nil {
		return nil, err
	}
	compiler := &driverapi.Compiler{Name: fmt.Sprint("hipRTC ", r.version), Generation: r.version.major()}
	return compiler, library.Bind(compiler.Symbols("hiprtc", "Code"))
}
