package cuda

import (
	"fmt"

	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
)

// Constants of cuda.h.
const (
	attributeMultiprocessorCount   = 16
	attributeCapabilityMajor       = 75
	attributeCapabilityMinor       = 76
	attributeHostPageTables        = 100
	attributeVirtualMemory         = 102
	attributeDescriptors           = 103
	attributeRDMAWithVirtualMemory = 110
	attributeRDMA                  = 116
	attributeDmaBuf                = 124
	attributeMPSEnabled            = 133
	p2pNativeAtomicSupported       = 3
	pointerMemoryType              = 2
	pointerDevicePointer           = 3
	pointerIsManaged               = 8
	pointerDeviceOrdinal           = 9
	pointerIsIPCCapable            = 10
	pointerRangeStart              = 11
	pointerRangeSize               = 12
	pointerPool                    = 17
	memoryTypeHost                 = 1
	memoryTypeDevice               = 2
	allocationPinned               = 1
	handleTypeDescriptor           = 1
	rangeHandleDmaBuf              = 1
	locationDevice                 = 1
	accessReadWrite                = 3
	granularityMinimum             = 0
	memOpWait32                    = 1
	memOpWrite32                   = 2
	memOpWait64                    = 4
	memOpWrite64                   = 5
	copyInStreamOrder              = 1
	copyPreferOverlap              = 1
	legacyStream                   = 1
	perThreadStream                = 2
)

// api is the part of the driver's interface that Shoal uses.
type api struct {
	driverapi.API
	init, driverGetVersion, getErrorName, getErrorString                        dl.Func
	deviceGetCount, deviceGet, deviceGetName, deviceGetUUID, deviceGetAttribute dl.Func
	deviceGetPCIBusID, deviceCanAccessPeer, deviceGetP2PAttribute               dl.Func
	primaryCtxRetain, ctxGetDevice, ctxEnablePeerAccess, launchKernelEx         dl.Func
	pointerGetAttribute, pointerGetAttributes, memcpyAsync, streamBatchMemOp    dl.Func
	memAddressReserve, memAddressFree, memGetGranularity, memCreate, memRelease dl.Func
	memMap, memUnmap, memSetAccess, memGetAccess                                dl.Func
	memRetainHandle, memGetProperties, memExport, memImport                     dl.Func
	memGetRangeHandle, memcpyBatchAsync                                         dl.Func
}

// symbols names the versions that the drivers of both CUDA 12 and CUDA 13 export.
func (a *api) symbols() map[string]*dl.Func {
	return map[string]*dl.Func{
		"cuInit":                                 &a.init,
		"cuDriverGetVersion":                     &a.driverGetVersion,
		"cuGetErrorName":                         &a.getErrorName,
		"cuGetErrorString":                       &a.getErrorString,
		"cuDeviceGetCount":                       &a.deviceGetCount,
		"cuDeviceGet":                            &a.deviceGet,
		"cuDeviceGetName":                        &a.deviceGetName,
		"cuDeviceGetUuid_v2":                     &a.deviceGetUUID,
		"cuDeviceGetPCIBusId":                    &a.deviceGetPCIBusID,
		"cuLaunchKernelEx":                       &a.launchKernelEx,
		"cuCtxGetDevice":                         &a.ctxGetDevice,
		"cuPointerGetAttributes":                 &a.pointerGetAttributes,
		"cuStreamBatchMemOp_v2":                  &a.streamBatchMemOp,
		"cuDeviceGetAttribute":                   &a.deviceGetAttribute,
		"cuDeviceCanAccessPeer":                  &a.deviceCanAccessPeer,
		"cuDeviceGetP2PAttribute":                &a.deviceGetP2PAttribute,
		"cuCtxEnablePeerAccess":                  &a.ctxEnablePeerAccess,
		"cuDevicePrimaryCtxRetain":               &a.primaryCtxRetain,
		"cuCtxGetCurrent":                        &a.GetCurrent,
		"cuCtxSetCurrent":                        &a.SetCurrent,
		"cuMemAlloc_v2":                          &a.MemAlloc,
		"cuMemFree_v2":                           &a.MemFree,
		"cuMemGetAddressRange_v2":                &a.MemGetAddressRange,
		"cuPointerGetAttribute":                  &a.pointerGetAttribute,
		"cuMemAddressReserve":                    &a.memAddressReserve,
		"cuMemAddressFree":                       &a.memAddressFree,
		"cuMemGetAllocationGranularity":          &a.memGetGranularity,
		"cuMemCreate":                            &a.memCreate,
		"cuMemRelease":                           &a.memRelease,
		"cuMemMap":                               &a.memMap,
		"cuMemUnmap":                             &a.memUnmap,
		"cuMemSetAccess":                         &a.memSetAccess,
		"cuMemGetAccess":                         &a.memGetAccess,
		"cuMemRetainAllocationHandle":            &a.memRetainHandle,
		"cuMemGetAllocationPropertiesFromHandle": &a.memGetProperties,
		"cuMemExportToShareableHandle":           &a.memExport,
		"cuMemImportFromShareableHandle":         &a.memImport,
		"cuMemGetHandleForAddressRange":          &a.memGetRangeHandle,
		"cuMemHostRegister_v2":                   &a.MemHostRegister,
		"cuMemHostUnregister":                    &a.MemHostUnregister,
		"cuMemHostGetDevicePointer_v2":           &a.MemHostGetDevicePointer,
		"cuIpcGetMemHandle":                      &a.IPCGetMemHandle,
		"cuIpcOpenMemHandle_v2":                  &a.IPCOpenMemHandle,
		"cuIpcCloseMemHandle":                    &a.IPCCloseMemHandle,
		"cuMemcpyHtoDAsync_v2":                   &a.MemcpyHtoDAsync,
		"cuMemcpyDtoHAsync_v2":                   &a.MemcpyDtoHAsync,
		"cuMemcpyAsync":                          &a.memcpyAsync,
		"cuMemsetD8Async":                        &a.MemsetD8Async,
		"cuModuleLoadData":                       &a.ModuleLoadData,
		"cuModuleGetFunction":                    &a.ModuleGetFunction,
		"cuLaunchKernel":                         &a.LaunchKernel,
		"cuStreamCreate":                         &a.StreamCreate,
		"cuStreamDestroy_v2":                     &a.StreamDestroy,
		"cuStreamSynchronize":                    &a.StreamSynchronize,
		"cuStreamWaitEvent":                      &a.StreamWaitEvent,
		"cuEventCreate":                          &a.EventCreate,
		"cuEventDestroy_v2":                      &a.EventDestroy,
		"cuEventRecord":                          &a.EventRecord,
		"cuEventQuery":                           &a.EventQuery,
		"cuEventElapsedTime":                     &a.EventElapsedTime,
		"cuThreadExchangeStreamCaptureMode":      &a.ExchangeCaptureMode,
		"cuStreamGetCaptureInfo_v2":              &a.GetCaptureInfo,
		"cuStreamBeginCapture_v2":                &a.BeginCapture,
		"cuStreamEndCapture":                     &a.EndCapture,
		"cuGraphInstantiateWithFlags":            &a.GraphInstantiate,
		"cuGraphDestroy":                         &a.GraphDestroy,
		"cuGraphLaunch":                          &a.GraphLaunch,
		"cuGraphExecDestroy":                     &a.GraphExecDestroy,
	}
}

func loadAPI(name string) (*api, error) {
	library, err := dl.Open(name)
	if err != nil {
		return nil, fmt.Errorf("%w (%w): install it; in a container, pass the GPUs in (docker run --gpus all)",
			ErrNoDriver, err)
	}
	a := new(api)
	if err := a.Bind(library, a.symbols(), a.explain); err != nil {
		return nil, fmt.Errorf("the NVIDIA driver is too old: %s: %w", adviceNewerDriver, err)
	}
	a.FuncLoad, _ = library.Lookup("cuFuncLoad")                 // missing before CUDA 12.4
	a.memcpyBatchAsync, _ = library.Lookup("cuMemcpyBatchAsync") // missing before CUDA 12.8
	return a, nil
}
