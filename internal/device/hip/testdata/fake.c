// A runtime that only checks how it is called. It is built against AMD's headers, so the compiler holds each
// definition to its real prototype, and every constant and layout here is the real one.
//
// It shows two partitions of an MI300X, a GPU behind PCIe and a Radeon. The tests use the second.
#include <fcntl.h>
#include <hip/hip_runtime_api.h>
#include <hsa/hsa_ext_amd.h>
#include <stdio.h>
#include <string.h>

#include "captures.h"

#ifndef DEVICES
#define DEVICES 4
#endif

// The same values as in abi_test.go.
enum { kUsed = 1, kStream = 0x51, kUrgentStream, kSpoiledStream, kIdleStream, kServiceStream };
enum { kEvent = 0xe1, kTimedEvent, kModule, kKernel, kTemplate, kGraph, kCapture, kNewEvent };
enum { kOrdinary = 0x1000, kMemory = 0x2000, kScratch = 0x3000, kPinned = 0x4000, kManaged = 0x5000, kBytes = 512 };
enum { kPooled = 0x6000, kVirtual = 0x7000, kFarAway = 0x8000, kNoAccess = 0x9000, kPage = 0x1000 };

static __thread int current;
static __thread hipStreamCaptureMode mode = hipStreamCaptureModeGlobal;
static __thread hipError_t last;

// The names of the functions that have been called.
static char called[1 << 14];
const char* fake_called(void);
const char* fake_called(void) { return called; }

static hipError_t answer(const char* function, int right, hipError_t result) {
  char line[64];
  snprintf(line, sizeof line, " %s ", function);
  if (!strstr(called, line)) strcat(called, line);
  if (!right) result = hipErrorUnknown;
  if (result != hipSuccess && result != hipErrorNotReady) last = result;
  return result;
}

#define IS(handle, value) ((uintptr_t)(handle) == (value))
#define PAGE(p) ((uintptr_t)(p) / kPage * kPage)
#define GIVE(out, value) (*(out) = (void*)(uintptr_t)(value), 1)
// A call may come from anywhere, needs the device, or must also leave other threads' captures alone.
#define ANYWHERE(right) return answer(__func__, right, hipSuccess)
#define BOUND(right) ANYWHERE(current == kUsed && (right))
#define IF_LIVE(stream, result) \
  for (Live* s = live_stream(stream); s;) return answer(__func__, current == kUsed, result)
#define RELAXED(right) BOUND(mode == hipStreamCaptureModeRelaxed && (right))

hipError_t hipRuntimeGetVersion(int* version) { ANYWHERE(*version = HIP_VERSION); }
const char* hipGetErrorName(hipError_t code) { return answer(__func__, 1, hipSuccess), "hipErrorFake"; }
const char* hipGetErrorString(hipError_t code) { return answer(__func__, 1, hipSuccess), "faked"; }
hipError_t hipGetLastError(void) {
  const hipError_t error = last;
  last = answer(__func__, 1, hipSuccess);
  return error;
}

hipError_t hipGetDeviceCount(int* count) {
  return answer(__func__, 1, (*count = DEVICES) ? hipSuccess : hipErrorNoDevice);
}
hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* p, int device) {
  memset(p, 0x55, sizeof *p);
  strcpy(p->name, device == 3 ? "" : "Fake GPU");
  strcpy(p->gcnArchName, device == 3 ? "gfx1100" : device == 2 ? "gfx950" : "gfx942:sramecc+:xnack-");
  p->multiProcessorCount = 38;
  ANYWHERE(1);
}
hipError_t hipDeviceGetPCIBusId(char* id, int length, int device) {
  ANYWHERE(snprintf(id, length, "0000:%02X:00.0", 0x1b + device / 2 * device) < length);
}
hipError_t hipGetDevice(int* device) { ANYWHERE((*device = current, 1)); }
hipError_t hipSetDevice(int device) { ANYWHERE((current = device) < DEVICES); }
hipError_t hipDeviceCanAccessPeer(int* can, int device, int peer) { ANYWHERE((*can = peer != 3, device == kUsed)); }
hipError_t hipExtGetLinkTypeAndHopCount(int device, int peer, uint32_t* type, uint32_t* hops) {
  *type = peer == 0 ? HSA_AMD_LINK_INFO_TYPE_XGMI : HSA_AMD_LINK_INFO_TYPE_PCIE;
  *hops = 1;
  ANYWHERE(device == kUsed);
}
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  return answer(__func__, current == kUsed && peer == 0 && flags == 0, hipErrorPeerAccessAlreadyEnabled);
}

hipError_t hipMalloc(void** p, size_t bytes) {
  if (bytes > kBytes) return answer(__func__, 1, hipErrorOutOfMemory);
  RELAXED(bytes == kBytes && GIVE(p, kMemory));
}
hipError_t hipExtMallocWithFlags(void** p, size_t bytes, unsigned flags) {
  RELAXED(bytes == kBytes && flags == hipDeviceMallocUncached && GIVE(p, kScratch));
}
hipError_t hipFree(void* p) { RELAXED(IS(p, kMemory)); }
hipError_t hipMemGetAddressRange(hipDeviceptr_t* base, size_t* bytes, hipDeviceptr_t p) {
  RELAXED(GIVE(base, PAGE(p)) && (*bytes = kBytes));
}
hipError_t hipPointerGetAttributes(hipPointerAttribute_t* attributes, const void* p) {
  if (!p) return answer(__func__, 1, hipErrorInvalidValue);
  memset(attributes, 0x55, sizeof *attributes);
  attributes->type = IS(p, kOrdinary)      ? hipMemoryTypeUnregistered
                     : PAGE(p) == kPinned  ? hipMemoryTypeHost
                     : PAGE(p) == kManaged ? hipMemoryTypeManaged
                                           : hipMemoryTypeDevice;
  attributes->device = PAGE(p) == kFarAway ? 3 : PAGE(p) == kNoAccess ? 0 : kUsed;
  ANYWHERE(1);
}
hipError_t hipPointerGetAttribute(void* value, hipPointer_attribute which, hipDeviceptr_t p) {
  if (HIP_VERSION_MAJOR < 7) return answer(__func__, 1, hipErrorNotSupported);
  RELAXED(which == HIP_POINTER_ATTRIBUTE_MEMPOOL_HANDLE && GIVE((hipMemPool_t*)value, PAGE(p) == kPooled));
}
hipError_t hipMemGetAccess(unsigned long long* flags, const hipMemLocation* location, void* p) {
  const int set = PAGE(p) == (location->id == kUsed ? kVirtual : kNoAccess);
  // ROCm 6.0 succeeds for any memory.
  if (!set) return answer(__func__, 1, HIP_VERSION_MAJOR < 7 ? hipSuccess : hipErrorInvalidValue);
  RELAXED(location->type == hipMemLocationTypeDevice && (*flags = hipMemAccessFlagsProtReadWrite));
}
hipError_t hipHostRegister(void* host, size_t bytes, unsigned flags) {
  const unsigned usual = hipHostRegisterPortable | hipHostRegisterMapped;
#ifdef hipExtHostRegisterUncached
  const unsigned wanted = usual | hipExtHostRegisterUncached;
#else
  const unsigned wanted = usual;
  if (flags > 15) return answer(__func__, 1, hipErrorInvalidValue);
#endif
  RELAXED(bytes == 4 && !memcmp(host, "host", 4) && flags == wanted);
}
hipError_t hipHostGetDevicePointer(void** p, void* host, unsigned flags) {
  RELAXED(!memcmp(host, "host", 4) && flags == 0 && GIVE(p, kPinned));
}
hipError_t hipHostUnregister(void* host) { RELAXED(!memcmp(host, "host", 4)); }

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* p) {
  for (size_t i = 0; i < sizeof *handle; i++) handle->reserved[i] = i + 1;
  RELAXED(IS(p, kMemory));
}
hipError_t hipIpcOpenMemHandle(void** p, hipIpcMemHandle_t handle, unsigned flags) {
  if (handle.reserved[0] == 0) return answer(__func__, 1, hipErrorInvalidDevicePointer);
  if (handle.reserved[0] == 2) return answer(__func__, 1, hipErrorInvalidContext);
  int right = flags == hipIpcMemLazyEnablePeerAccess;
  for (size_t i = 0; i < sizeof handle; i++) right &= handle.reserved[i] == i + 1;
  RELAXED(right && GIVE(p, kScratch));
}
hipError_t hipIpcCloseMemHandle(void* p) { RELAXED(IS(p, kScratch)); }

hsa_status_t hsa_system_get_info(hsa_system_info_t which, void* value) {
  *(bool*)value = true;
  return which == HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_INVALID_ARGUMENT;
}
hsa_status_t hsa_amd_portable_export_dmabuf(const void* p, size_t bytes, int* dmabuf, uint64_t* offset) {
  if (!IS(p, kScratch) || bytes != kPage) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  *dmabuf = open("/dev/null", O_RDONLY);
  *offset = 1ull << 32;
  return HSA_STATUS_SUCCESS;
}

#if HIP_VERSION_MAJOR < 7
typedef void* Source;
#else
typedef const void* Source;
#endif
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, Source from, size_t bytes, hipStream_t stream) {
  RELAXED(IS(to, kMemory) && bytes == 4 && !memcmp(from, "host", 4) && IS(stream, kStream));
}
hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, size_t bytes, hipStream_t stream) {
  RELAXED(IS(from, kMemory) && bytes == 4 && memcpy(to, "back", 4) && IS(stream, kStream));
}
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  RELAXED(IS(to, kMemory) && IS(from, kPinned) && bytes == kBytes && kind == hipMemcpyDefault && IS(stream, kStream));
}
hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
  RELAXED(IS(to, kMemory) && value == 0 && bytes == kBytes && IS(stream, kStream));
}

static const void* image;
const void* fake_image(void);
const void* fake_image(void) { return image; }
hipError_t hipModuleLoadData(hipModule_t* module, const void* code) {
  image = code;
  RELAXED(!memcmp(code, "code", 4) && GIVE(module, kModule));
}
hipError_t hipModuleGetFunction(hipFunction_t* kernel, hipModule_t module, const char* name) {
  RELAXED(IS(module, kModule) && !strcmp(name, "add") && GIVE(kernel, kKernel));
}
hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                                 hipStream_t stream, void** parameters, void** extra) {
  IF_LIVE(stream, live_launch(s));
  BOUND(IS(kernel, kKernel) && grid_x == 3 && grid_y == 1 && grid_z == 1 && block_x == 512 && block_y == 1 &&
        block_z == 1 && shared == 0 && IS(stream, kStream) && !memcmp(parameters[0], "argument", 8) && !extra);
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  RELAXED(flags == hipStreamDefault && GIVE(stream, kStream));
}
hipError_t hipDeviceGetStreamPriorityRange(int* least, int* greatest) { BOUND((*least = 1, *greatest = -1)); }
hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int priority) {
  RELAXED(flags == hipStreamNonBlocking && priority * priority == 1 &&
          GIVE(stream, priority < 0 ? kUrgentStream : kServiceStream));
}
hipError_t hipStreamDestroy(hipStream_t stream) {
  IF_LIVE(stream, (s->destroyed = 1, live_event.looks_left = 0, hipSuccess));
  RELAXED(IS(stream, kStream));
}
hipError_t hipStreamSynchronize(hipStream_t stream) {
  IF_LIVE(stream, live_synchronize());
  return answer(__func__, mode == hipStreamCaptureModeRelaxed,
                IS(stream, kStream) ? hipSuccess : hipErrorIllegalAddress);
}
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  IF_LIVE(stream, live_wait(s));
  BOUND(IS(stream, kStream) && IS(event, kEvent) && flags == 0);
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  RELAXED(flags == hipEventDefault && GIVE(event, capturing ? kLiveEvent : kTimedEvent));
}
hipError_t hipEventDestroy(hipEvent_t event) { RELAXED(IS(event, kEvent) || IS(event, kLiveEvent)); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  IF_LIVE(stream, live_record(s));
  BOUND(IS(event, kEvent) && IS(stream, kStream));
}
// There is no hipEventQuery here, because it can spoil another thread's capture.
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t from, hipEvent_t to) {
  if (from == to && IS(to, kLiveEvent)) return answer(__func__, 1, live_progress());
  if (from == to)
    return answer(__func__, 1,
                  IS(to, kEvent)      ? hipErrorNotReady
                  : IS(to, kNewEvent) ? hipErrorInvalidHandle
                                      : hipSuccess);
  RELAXED(IS(from, kEvent) && IS(to, kTimedEvent) && (*milliseconds = 0.25f));
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* other) {
  const hipStreamCaptureMode previous = mode;
  mode = *other;
  *other = previous;
  ANYWHERE(1);
}
hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long* id,
                                      hipGraph_t* graph, const hipGraphNode_t** nodes, size_t* count) {
  const Live* s = live_stream(stream);
  if (s) {
    *status = (*id = s->capture) ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    if (nodes) *nodes = s->last.list, *count = s->last.count;
    BOUND(!graph);
  }
  *status = IS(stream, kStream)          ? hipStreamCaptureStatusActive
            : IS(stream, kSpoiledStream) ? hipStreamCaptureStatusInvalidated
                                         : hipStreamCaptureStatusNone;
  BOUND((*id = kCapture) && !graph && !nodes == !count);
}
hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t* nodes, size_t count, unsigned flags) {
  Live* s = live_stream(stream);
  if (!s) BOUND(IS(stream, kStream) && count == 0 && flags == hipStreamAddCaptureDependencies);
  if (flags == hipStreamSetCaptureDependencies) s->last.count = 0;
  return answer(__func__, current == kUsed && s->capture, add_nodes(s, nodes, count));
}
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode how) {
  IF_LIVE(stream, live_begin(s));
  BOUND(IS(stream, kStream) && how == hipStreamCaptureModeRelaxed);
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  IF_LIVE(stream, (GIVE(graph, kTemplate), live_end(s, 0)));
  RELAXED(IS(stream, kStream) && GIVE(graph, kTemplate));
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* ready, hipGraph_t graph, unsigned long long flags) {
  RELAXED(IS(graph, kTemplate) && flags == 0 && GIVE(ready, kGraph));
}
hipError_t hipGraphDestroy(hipGraph_t graph) { RELAXED(IS(graph, kTemplate)); }
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) { BOUND(IS(graph, kGraph) && IS(stream, kStream)); }
hipError_t hipGraphExecDestroy(hipGraphExec_t graph) { RELAXED(IS(graph, kGraph)); }
