package cuda

import (
	"fmt"

	"github.com/ebitengine/purego"

	"github.com/shoal/shoal/internal/dl"
)

// Constants of cuda.h.
const (
	attributeMultiprocessorCount = 16
	attributeCapabilityMajor     = 75
	attributeCapabilityMinor     = 76
	attributeMPSEnabled          = 133
	p2pNativeAtomicSupported     = 3
	pointerMemoryType            = 2
	memoryTypeHost               = 1
	memoryTypeDevice             = 2
	hostRegisterPortable         = 1
	hostRegisterDeviceMap        = 2
	ipcLazyEnablePeerAccess      = 1
	streamNonBlocking            = 1
	eventDisableTiming           = 2
	memOpWait32                  = 1
	memOpWrite32                 = 2
	captureModeRelaxed           = 2
	captureStatusActive          = 1
	captureStatusInvalidated     = 2
)

// ipcHandle is CUipcMemHandle.
type ipcHandle struct{ reserved [64]byte }

// api is the part of the driver's interface that Shoal uses.
type api struct {
	init, driverGetVersion, getErrorName, getErrorString                        dl.Func
	deviceGetCount, deviceGet, deviceGetName, deviceGetUUID, deviceGetAttribute dl.Func
	deviceCanAccessPeer, deviceGetP2PAttribute, ctxEnablePeerAccess             dl.Func
	primaryCtxRetain, ctxGetCurrent, ctxSetCurrent                              dl.Func
	memAlloc, memFree, memGetAddressRange, pointerGetAttribute                  dl.Func
	memHostRegister, memHostUnregister, memHostGetDevicePointer                 dl.Func
	ipcGetMemHandle, ipcOpenMemHandle, ipcCloseMemHandle                        dl.Func
	memcpyHtoDAsync, memcpyDtoHAsync, memcpyAsync, memsetD8Async                dl.Func
	moduleLoadData, moduleGetFunction, launchKernel                             dl.Func
	streamCreate, streamDestroy, streamSynchronize, streamWaitEvent             dl.Func
	eventCreate, eventDestroy, eventRecord, eventQuery, eventElapsedTime        dl.Func
	exchangeCaptureMode, getCaptureInfo, beginCapture, endCapture               dl.Func
	graphInstantiate, graphDestroy, graphLaunch, graphExecDestroy               dl.Func
	deviceGetPCIBusID, ctxGetDevice, pointerGetAttributes, streamBatchMemOp     dl.Func

	// funcLoad has no address before CUDA 12.4.
	funcLoad dl.Func
	// openIPC calls ipcOpenMemHandle, which takes a struct by value.
	openIPC func(result uintptr, handle ipcHandle, flags uint32) int32
}

// symbols names the versions that the drivers of both CUDA 12 and CUDA 13 export.
func (a *api) symbols() map[string]*dl.Func {
	return map[string]*dl.Func{
		"cuInit":                            &a.init,
		"cuDriverGetVersion":                &a.driverGetVersion,
		"cuGetErrorName":                    &a.getErrorName,
		"cuGetErrorString":                  &a.getErrorString,
		"cuDeviceGetCount":                  &a.deviceGetCount,
		"cuDeviceGet":                       &a.deviceGet,
		"cuDeviceGetName":                   &a.deviceGetName,
		"cuDeviceGetUuid_v2":                &a.deviceGetUUID,
		"cuDeviceGetPCIBusId":               &a.deviceGetPCIBusID,
		"cuCtxGetDevice":                    &a.ctxGetDevice,
		"cuPointerGetAttributes":            &a.pointerGetAttributes,
		"cuStreamBatchMemOp_v2":             &a.streamBatchMemOp,
		"cuDeviceGetAttribute":              &a.deviceGetAttribute,
		"cuDeviceCanAccessPeer":             &a.deviceCanAccessPeer,
		"cuDeviceGetP2PAttribute":           &a.deviceGetP2PAttribute,
		"cuCtxEnablePeerAccess":             &a.ctxEnablePeerAccess,
		"cuDevicePrimaryCtxRetain":          &a.primaryCtxRetain,
		"cuCtxGetCurrent":                   &a.ctxGetCurrent,
		"cuCtxSetCurrent":                   &a.ctxSetCurrent,
		"cuMemAlloc_v2":                     &a.memAlloc,
		"cuMemFree_v2":                      &a.memFree,
		"cuMemGetAddressRange_v2":           &a.memGetAddressRange,
		"cuPointerGetAttribute":             &a.pointerGetAttribute,
		"cuMemHostRegister_v2":              &a.memHostRegister,
		"cuMemHostUnregister":               &a.memHostUnregister,
		"cuMemHostGetDevicePointer_v2":      &a.memHostGetDevicePointer,
		"cuIpcGetMemHandle":                 &a.ipcGetMemHandle,
		"cuIpcOpenMemHandle_v2":             &a.ipcOpenMemHandle,
		"cuIpcCloseMemHandle":               &a.ipcCloseMemHandle,
		"cuMemcpyHtoDAsync_v2":              &a.memcpyHtoDAsync,
		"cuMemcpyDtoHAsync_v2":              &a.memcpyDtoHAsync,
		"cuMemcpyAsync":                     &a.memcpyAsync,
		"cuMemsetD8Async":                   &a.memsetD8Async,
		"cuModuleLoadData":                  &a.moduleLoadData,
		"cuModuleGetFunction":               &a.moduleGetFunction,
		"cuLaunchKernel":                    &a.launchKernel,
		"cuStreamCreate":                    &a.streamCreate,
		"cuStreamDestroy_v2":                &a.streamDestroy,
		"cuStreamSynchronize":               &a.streamSynchronize,
		"cuStreamWaitEvent":                 &a.streamWaitEvent,
		"cuEventCreate":                     &a.eventCreate,
		"cuEventDestroy_v2":                 &a.eventDestroy,
		"cuEventRecord":                     &a.eventRecord,
		"cuEventQuery":                      &a.eventQuery,
		"cuEventElapsedTime":                &a.eventElapsedTime,
		"cuThreadExchangeStreamCaptureMode": &a.exchangeCaptureMode,
		"cuStreamGetCaptureInfo_v2":         &a.getCaptureInfo,
		"cuStreamBeginCapture_v2":           &a.beginCapture,
		"cuStreamEndCapture":                &a.endCapture,
		"cuGraphInstantiateWithFlags":       &a.graphInstantiate,
		"cuGraphDestroy":                    &a.graphDestroy,
		"cuGraphLaunch":                     &a.graphLaunch,
		"cuGraphExecDestroy":                &a.graphExecDestroy,
	}
}

func loadAPI(name string) (*api, error) {
	library, err := dl.Open(name)
	if err != nil {
		return nil, fmt.Errorf("%w (%w): install it; in a container, pass the GPUs in (docker run --gpus all)",
			ErrNoDriver, err)
	}
	a := new(api)
	if err := library.Bind(a.symbols()); err != nil {
		return nil, fmt.Errorf("the NVIDIA driver is too old: %s: %w", adviceNewerDriver, err)
	}
	a.funcLoad, _ = library.Lookup("cuFuncLoad")
	purego.RegisterFunc(&a.openIPC, a.ipcOpenMemHandle.Address)
	return a, nil
}
