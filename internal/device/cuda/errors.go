package cuda

import (
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
)

// What a machine may lack. The errors that wrap these say what to change.
var (
	ErrNoDriver   = errors.New("no NVIDIA driver")
	ErrNoDevice   = errors.New("no NVIDIA GPU")
	ErrNoCompiler = errors.New("no usable NVRTC, the compiler of the GPU kernels")
)

// Values of CUresult.
const (
	errorInvalidValue        = 1
	errorOutOfMemory         = 2
	errorStubLibrary         = 34
	errorDeviceUnavailable   = 46
	errorNoDevice            = 100
	errorPeerUnsupported     = 217
	errorIllegalAddress      = 700
	errorPeerAlreadyEnabled  = 704
	errorSystemNotReady      = 802
	errorDriverMismatch      = 803
	errorMPSConnectionFailed = 805
)

const (
	adviceNewerDriver = "install one for CUDA 12 or later (release 525 and up)"
	adviceNoDevice    = "check that nvidia-smi lists a GPU and that CUDA_VISIBLE_DEVICES does not hide it"
)

var kinds = map[int32]error{errorNoDevice: ErrNoDevice, errorStubLibrary: ErrNoDriver}

var advice = map[int32]string{
	errorOutOfMemory:         "free memory on the GPU (nvidia-smi shows who holds it), or use smaller buffers or fewer ranks per GPU",
	errorStubLibrary:         "take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH",
	errorDeviceUnavailable:   "another process holds the GPU in exclusive mode: choose another GPU, or share this one through MPS",
	errorNoDevice:            adviceNoDevice,
	errorPeerUnsupported:     "choose GPUs that reach each other's memory (nvidia-smi topo -p2p r)",
	errorIllegalAddress:      "check that every buffer is device memory and as long as the call says, then restart the process",
	errorSystemNotReady:      "start nvidia-fabricmanager",
	errorDriverMismatch:      "libcuda and the kernel module differ in version: reboot, or reinstall the driver",
	errorMPSConnectionFailed: "check CUDA_MPS_PIPE_DIRECTORY and that nvidia-cuda-mps-control is running",
}

func (a *api) explain(code int32) driverapi.Explanation {
	frame := dl.NewFrame()
	defer frame.Release()
	describe := func(getter dl.Func, fallback string) string {
		if int32(frame.Call(getter, uintptr(code), frame.Out(0))) != driverapi.Success {
			return fallback
		}
		return dl.String(frame.Word(0))
	}
	return driverapi.Explanation{
		Name:    describe(a.getErrorName, fmt.Sprint("CUDA error ", code)),
		Meaning: describe(a.getErrorString, "no description"),
		Remedy:  advice[code],
		Kind:    kinds[code],
	}
}
