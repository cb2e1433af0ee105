package hip

import (
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
)

// Constants of HIP's and HSA's headers.
const (
	deviceMallocUncached = 3
	hostRegisterUncached = 0x80000000
	memcpyDefault        = 4
	memoryTypeHost       = 1
	memoryTypeDevice     = 2
	memoryTypeManaged    = 3
	pointerPool          = 17
	locationDevice       = 1
	accessReadWrite      = 3
	addDependencies      = 0
	setDependencies      = 1
	linkTypeXGMI         = 4
	systemInfoDmaBuf     = 0x204
)

// properties is hipDeviceProp_tR0600.
type properties struct {
	name         [256]byte
	uuid         [16]byte
	_            [116]byte
	computeUnits int32
	_            [96]uint64
	target       [256]byte
	_            [56]byte
}

// api is the part of the runtime's interface that Shoal uses.
type api struct {
	driverapi.API
	runtimeGetVersion, getErrorName, getErrorString          dl.Func
	getDeviceCount, getDeviceProperties, deviceGetPCIBusID   dl.Func
	deviceCanAccessPeer, deviceEnablePeerAccess, getLinkType dl.Func
	mallocWithFlags, pointerGetAttributes, memcpyAsync       dl.Func
	pointerGetAttribute, memGetAccess                        dl.Func
	streamCreateWithPriority, deviceGetStreamPriorityRange   dl.Func
	updateCaptureDependencies                                dl.Func
	// These are HSA's, which HIP loads, and may be missing.
	systemGetInfo, exportDmaBuf dl.Func
}

// symbols names the functions that both ROCm 6 and ROCm 7 export.
func (a *api) symbols() map[string]*dl.Func {
	return map[string]*dl.Func{
		"hipRuntimeGetVersion":               &a.runtimeGetVersion,
		"hipGetErrorName":                    &a.getErrorName,
		"hipGetErrorString":                  &a.getErrorString,
		"hipGetLastError":                    &a.ClearError,
		"hipGetDeviceCount":                  &a.getDeviceCount,
		"hipGetDevicePropertiesR0600":        &a.getDeviceProperties,
		"hipDeviceGetPCIBusId":               &a.deviceGetPCIBusID,
		"hipDeviceCanAccessPeer":             &a.deviceCanAccessPeer,
		"hipDeviceEnablePeerAccess":          &a.deviceEnablePeerAccess,
		"hipExtGetLinkTypeAndHopCount":       &a.getLinkType,
		"hipGetDevice":                       &a.GetCurrent,
		"hipSetDevice":                       &a.SetCurrent,
		"hipMalloc":                          &a.MemAlloc,
		"hipExtMallocWithFlags":              &a.mallocWithFlags,
		"hipFree":                            &a.MemFree,
		"hipMemGetAddressRange":              &a.MemGetAddressRange,
		"hipPointerGetAttributes":            &a.pointerGetAttributes,
		"hipPointerGetAttribute":             &a.pointerGetAttribute,
		"hipMemGetAccess":                    &a.memGetAccess,
		"hipHostRegister":                    &a.MemHostRegister,
		"hipHostUnregister":                  &a.MemHostUnregister,
		"hipHostGetDevicePointer":            &a.MemHostGetDevicePointer,
		"hipIpcGetMemHandle":                 &a.IPCGetMemHandle,
		"hipIpcOpenMemHandle":                &a.IPCOpenMemHandle,
		"hipIpcCloseMemHandle":               &a.IPCCloseMemHandle,
		"hipMemcpyHtoDAsync":                 &a.MemcpyHtoDAsync,
		"hipMemcpyDtoHAsync":                 &a.MemcpyDtoHAsync,
		"hipMemcpyAsync":                     &a.memcpyAsync,
		"hipMemsetAsync":                     &a.MemsetD8Async,
		"hipModuleLoadData":                  &a.ModuleLoadData,
		"hipModuleGetFunction":               &a.ModuleGetFunction,
		"hipModuleLaunchKernel":              &a.LaunchKernel,
		"hipStreamCreateWithFlags":           &a.StreamCreate,
		"hipStreamCreateWithPriority":        &a.streamCreateWithPriority,
		"hipDeviceGetStreamPriorityRange":    &a.deviceGetStreamPriorityRange,
		"hipStreamDestroy":                   &a.StreamDestroy,
		"hipStreamSynchronize":               &a.StreamSynchronize,
		"hipStreamWaitEvent":                 &a.StreamWaitEvent,
		"hipEventCreateWithFlags":            &a.EventCreate,
		"hipEventDestroy":                    &a.EventDestroy,
		"hipEventRecord":                     &a.EventRecord,
		"hipEventElapsedTime":                &a.EventElapsedTime,
		"hipThreadExchangeStreamCaptureMode": &a.ExchangeCaptureMode,
		"hipStreamGetCaptureInfo_v2":         &a.GetCaptureInfo,
		"hipStreamUpdateCaptureDependencies": &a.updateCaptureDependencies,
		"hipStreamBeginCapture":              &a.BeginCapture,
		"hipStreamEndCapture":                &a.EndCapture,
		"hipGraphInstantiateWithFlags":       &a.GraphInstantiate,
		"hipGraphDestroy":                    &a.GraphDestroy,
		"hipGraphLaunch":                     &a.GraphLaunch,
		"hipGraphExecDestroy":                &a.GraphExecDestroy,
	}
}
