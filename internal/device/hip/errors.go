package hip

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
)

// What a machine may lack. The errors that wrap these say what to change.
var (
	ErrNoRuntime  = errors.New("no HIP runtime")
	ErrNoDevice   = errors.New("no AMD GPU")
	ErrNoCompiler = errors.New("no usable hipRTC, the compiler of the GPU kernels")
)

// Values of hipError_t.
const (
	errorInvalidValue         = 1
	errorOutOfMemory          = 2
	errorInvalidDevicePointer = 17
	errorNoDevice             = 100
	errorInvalidContext       = 201
	errorInvalidHandle        = 400
	errorIllegalAddress       = 700
	errorPeerAlreadyEnabled   = 704
	errorCaptureIsolation     = 905
)

const adviceNewerROCm = "install ROCm 6 or 7, and set ROCM_PATH if it is not in /opt/rocm"

var advice = map[int32]string{
	errorOutOfMemory: "free memory on the GPU (amd-smi process shows who holds it), or use smaller buffers or fewer ranks per GPU",
	errorInvalidDevicePointer: "for GPUs to share memory between processes, hide them with HIP_VISIBLE_DEVICES and not " +
		"ROCR_VISIBLE_DEVICES, and try HSA_ENABLE_IPC_MODE_LEGACY=0; or set NCCL_P2P_DISABLE=1",
	errorInvalidContext: "HIP shares no memory between processes that have the same ID, as those of two containers may: " +
		"give them one PID namespace (docker run --pid host), or set NCCL_P2P_DISABLE=1",
	errorIllegalAddress: "check that every buffer is device memory and as long as the call says, then restart the process",
}

func (a *api) explain(code int32) driverapi.Explanation {
	frame := dl.NewFrame()
	defer frame.Release()
	return driverapi.Explanation{
		Name:    dl.String(frame.Call(a.getErrorName, uintptr(code))),
		Meaning: dl.String(frame.Call(a.getErrorString, uintptr(code))),
		Remedy:  advice[code],
	}
}

// kernelDriver is the file through which ROCm reaches every GPU.
const kernelDriver = "/dev/kfd"

// whyNoDevice is given what the system says about opening kernelDriver. HIP gives one code for every cause.
func whyNoDevice(access error) string {
	switch {
	case errors.Is(access, fs.ErrNotExist):
		return kernelDriver + " is missing: load the amdgpu driver; in a container, pass the GPUs in " +
			"(docker run --device /dev/kfd --device /dev/dri)"
	case access != nil:
		return fmt.Sprintf("%s: %v: add this user to the render and video groups", kernelDriver, access)
	}
	var hiding []string
	for _, name := range []string{"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"} {
		if value, set := os.LookupEnv(name); set {
			hiding = append(hiding, fmt.Sprintf("%s=%q", name, value))
		}
	}
	if len(hiding) == 0 {
		return "check that rocminfo lists a GPU; in a container, pass in /dev/dri too"
	}
	return "check " + strings.Join(hiding, " and ") + ": ROCR_VISIBLE_DEVICES applies first, and the others count " +
		"from 0 among the GPUs that it leaves"
}

func (r *runtime) noDevice() error {
	return fmt.Errorf("%w, though ROCm %v is installed: %s", ErrNoDevice, r.version,
		whyNoDevice(unix.Access(kernelDriver, unix.R_OK|unix.W_OK)))
}
