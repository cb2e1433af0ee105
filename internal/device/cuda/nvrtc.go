package cuda

import (
	"fmt"
	"path/filepath"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
)

// Values of nvrtcResult.
const (
	nvrtcInvalidOption  = 5
	nvrtcBuiltinFailure = 7
)

// Compile builds a module for a target such as sm_90, or finds it in the disk cache. It needs
// neither a GPU nor a driver. The log has each kernel's registers, stack and spills.
func Compile(m driver.Module, target string, o driver.Options) (cubin []byte, log string, err error) {
	entry, err := toolchain(target, 0).Compile(m, o)
	return entry.Code, entry.Log, err
}

// toolchain gives code of no later generation than maxGeneration, unless that is zero.
func toolchain(target string, maxGeneration int) driverapi.Toolchain {
	return driverapi.Toolchain{
		Flags: []string{
			"--gpu-architecture=" + target, "--std=c++17",
			"--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--ptxas-options=-v",
		},
		MaxGeneration: maxGeneration,
		Find:          func(chosen string) (*driverapi.Compiler, error) { return findNVRTC(chosen, maxGeneration) },
	}
}

func loadNVRTC(name string, maxGeneration int) (*driverapi.Compiler, error) {
	library, err := dl.Open(name)
	if err != nil {
		return nil, err
	}
	var version dl.Func
	n := new(driverapi.Compiler)
	symbols := n.Symbols("nvrtc", "CUBIN")
	symbols["nvrtcVersion"] = &version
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
	if maxGeneration != 0 && major > maxGeneration {
		return nil, fmt.Errorf("%s is from CUDA %d, but the driver is for CUDA %d", name, major, maxGeneration)
	}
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
