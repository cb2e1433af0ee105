package cuda

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/memory"
)

// Values of nvrtcResult.
const (
	nvrtcInvalidOption  = 5
	nvrtcBuiltinFailure = 7
)

const targetFlag = "--gpu-architecture="

// Compile builds a module for a target such as sm_90, or finds it in the disk cache. It needs
// neither a GPU nor a driver. The log has each kernel's registers, stack and spills.
func Compile(m driver.Module, target string, o driver.Options) (cubin []byte, log string, err error) {
	entry, err := toolchain(target, 0).Compile(m, o)
	return entry.Code, entry.Log, err
}

// UsualTargets are those that a release carries kernels for. Each one's code also runs on the rest of its family.
var UsualTargets = []string{"sm_80", "sm_90", "sm_100", "sm_120"}

// Toolchain returns that of a target such as sm_90. If this machine has a driver, it makes code that the driver can load.
func Toolchain(target string) (driverapi.Toolchain, error) {
	if number, err := strconv.Atoi(strings.TrimPrefix(target, "sm_")); err != nil || number < 10*oldestCapability {
		return driverapi.Toolchain{}, fmt.Errorf("%s is not supported: name a compute capability of %d.0 or later, such as sm_90 for 9.0", target, oldestCapability)
	}
	if opened, err := Open(); err == nil {
		return toolchain(target, opened.(*system).generation), nil
	}
	return toolchain(target, 0), nil
}

// toolchain gives code of no later generation than maxGeneration, unless that is zero.
func toolchain(target string, maxGeneration int) driverapi.Toolchain {
	return driverapi.Toolchain{
		Target: target, Family: familyOf(target), Flags: compilerFlags,
		MaxGeneration: maxGeneration,
		Find:          wanted{target, maxGeneration}.find,
	}
}

func compilerFlags(target string) []string {
	return []string{
		targetFlag + target, "--std=c++17",
		"--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--ptxas-options=-v",
	}
}

// familyOf returns the first target of the same major version, whose code runs on the later ones too.
func familyOf(target string) string {
	if number, err := strconv.Atoi(strings.TrimPrefix(target, "sm_")); err == nil {
		return fmt.Sprint("sm_", number/10*10)
	}
	return target
}

// wanted is what an NVRTC must be able to build.
type wanted struct {
	target        string
	maxGeneration int // unless zero
}

// nearestTarget returns the target if the compiler knows it, or else its family. It returns "" if the compiler knows neither.
func nearestTarget(target string, known []int32) string {
	for _, candidate := range []string{target, familyOf(target)} {
		// The compiler judges a name that is not a GPU's own.
		if number, err := strconv.Atoi(strings.TrimPrefix(candidate, "sm_")); err != nil || slices.Contains(known, int32(number)) {
			return candidate
		}
	}
	return ""
}

func (w wanted) load(name string) (*driverapi.Compiler, error) {
	library, err := dl.Open(name)
	if err != nil {
		return nil, err
	}
	var version, countTargets, listTargets dl.Func
	n := new(driverapi.Compiler)
	symbols := n.Symbols("nvrtc", "CUBIN")
	symbols["nvrtcVersion"] = &version
	symbols["nvrtcGetNumSupportedArchs"], symbols["nvrtcGetSupportedArchs"] = &countTargets, &listTargets
	if err := library.Bind(symbols); err != nil {
		return nil, err
	}
	frame := dl.NewFrame()
	defer frame.Release()
	if err := n.Call(frame, version, frame.Out(0), frame.Out(1)); err != nil {
		return nil, err
	}
	major, minor := int(frame.Word(0)), int(frame.Word(1))
	if major < oldestCUDA {
		return nil, fmt.Errorf("%s is from CUDA %d, which is too old", name, major)
	}
	if w.maxGeneration != 0 && major > w.maxGeneration {
		return nil, fmt.Errorf("%s is from CUDA %d, but the driver is for CUDA %d", name, major, w.maxGeneration)
	}
	if err := n.Call(frame, countTargets, frame.Out(0)); err != nil {
		return nil, err
	}
	known := make([]int32, frame.Word(0))
	if err := n.Call(frame, listTargets, frame.Pin(memory.Bytes(known))); err != nil {
		return nil, err
	}
	nearest := nearestTarget(w.target, known)
	if nearest == "" {
		return nil, fmt.Errorf("%s is newer than this NVRTC: %s is from CUDA %d.%d", w.target, name, major, minor)
	}
	n.Instead = map[string]string{targetFlag + w.target: targetFlag + nearest}
	// NVRTC asks the loader for this library by name, which fails in a folder that the loader does
	// not search unless the library is loaded already. If it lies elsewhere, NVRTC may still find it.
	builtins := filepath.Join(filepath.Dir(version.File()), fmt.Sprintf("libnvrtc-builtins.so.%d.%d", major, minor))
	_, _ = dl.Open(builtins)

	n.Name, n.Generation = fmt.Sprintf("NVRTC %d.%d", major, minor), major
	n.Remedies = map[int32]string{
		nvrtcInvalidOption:  "if the GPU is newer than this NVRTC, set SHOAL_NVRTC to a later one",
		nvrtcBuiltinFailure: "restore " + builtins + ", which comes with NVRTC",
	}
	if major > 12 || minor >= 9 {
		// NVRTC's own cache would initialise the driver, and a hit in it has no log from ptxas.
		n.Flags = []string{"--no-cache"}
	}
	return n, nil
}
