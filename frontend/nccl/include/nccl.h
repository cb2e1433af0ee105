/* Shoal's declaration of the NCCL interface. docs/nccl.md says what works, and how it differs from NCCL. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* From 2.28 on, programs expect NCCL's device-side API. SHOAL_NCCL_HOST_ONLY makes them leave it out. */
#ifndef SHOAL_NCCL_HOST_ONLY
#define NCCL_MAJOR 2
#define NCCL_MINOR 31
#define NCCL_PATCH 2
#define NCCL_VERSION_CODE 23102
#else
#define NCCL_MAJOR 2
#define NCCL_MINOR 27
#define NCCL_PATCH 7
#define NCCL_VERSION_CODE 22707
#endif
#define NCCL_SUFFIX ""
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))

#include "shoal/nccl_runtime.h"
#include "shoal/nccl_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each function has a twin whose name starts with "p", for profilers that replace the first. */
#define SHOAL_NCCL(result, name, ...) \
  result name(__VA_ARGS__);           \
  result p##name(__VA_ARGS__)

SHOAL_NCCL(ncclResult_t, ncclGetVersion, int* version);
SHOAL_NCCL(const char*, ncclGetErrorString, ncclResult_t result);
/* Returns the diagnosis of the process's latest error. The text lasts until the thread asks again. */
SHOAL_NCCL(const char*, ncclGetLastError, ncclComm_t comm);
SHOAL_NCCL(void, ncclResetDebugInit, void);

/* Making communicators. A rank takes the calling thread's GPU, or none if the machine has none. */
SHOAL_NCCL(ncclResult_t, ncclGetUniqueId, ncclUniqueId* id);
SHOAL_NCCL(ncclResult_t, ncclCommInitRank, ncclComm_t* comm, int size, ncclUniqueId id, int rank);
SHOAL_NCCL(ncclResult_t, ncclCommInitRankConfig, ncclComm_t* comm, int size, ncclUniqueId id, int rank,
           ncclConfig_t* config);
SHOAL_NCCL(ncclResult_t, ncclCommInitRankScalable, ncclComm_t* comm, int size, int rank, int idCount, ncclUniqueId* ids,
           ncclConfig_t* config);
SHOAL_NCCL(ncclResult_t, ncclCommInitAll, ncclComm_t* comms, int size, const int* devices);
SHOAL_NCCL(ncclResult_t, ncclCommSplit, ncclComm_t comm, int color, int key, ncclComm_t* child, ncclConfig_t* config);
SHOAL_NCCL(ncclResult_t, ncclCommShrink, ncclComm_t comm, int* excluded, int excludedCount, ncclComm_t* child,
           ncclConfig_t* config, int flags);
/* To grow, one member makes an ID and passes it. Members give the rank -1, and newcomers a null communicator. */
SHOAL_NCCL(ncclResult_t, ncclCommGetUniqueId, ncclComm_t comm, ncclUniqueId* id);
SHOAL_NCCL(ncclResult_t, ncclCommGrow, ncclComm_t comm, int size, const ncclUniqueId* id, int rank, ncclComm_t* child,
           ncclConfig_t* config);

/* Ending them. Finalize and Destroy wait for queued calls; Revoke and Abort end them. */
SHOAL_NCCL(ncclResult_t, ncclCommFinalize, ncclComm_t comm);
SHOAL_NCCL(ncclResult_t, ncclCommDestroy, ncclComm_t comm);
SHOAL_NCCL(ncclResult_t, ncclCommRevoke, ncclComm_t comm, int flags);
SHOAL_NCCL(ncclResult_t, ncclCommAbort, ncclComm_t comm);

SHOAL_NCCL(ncclResult_t, ncclCommGetAsyncError, ncclComm_t comm, ncclResult_t* error);
SHOAL_NCCL(ncclResult_t, ncclCommCount, const ncclComm_t comm, int* size);
SHOAL_NCCL(ncclResult_t, ncclCommUserRank, const ncclComm_t comm, int* rank);
SHOAL_NCCL(ncclResult_t, ncclCommCuDevice, const ncclComm_t comm, int* device);

/* Memory. Every rank registers a window, and peers then reach it directly. */
SHOAL_NCCL(ncclResult_t, ncclMemAlloc, void** address, size_t bytes);
SHOAL_NCCL(ncclResult_t, ncclMemFree, void* address);
SHOAL_NCCL(ncclResult_t, ncclCommRegister, const ncclComm_t comm, void* address, size_t bytes, void** handle);
SHOAL_NCCL(ncclResult_t, ncclCommDeregister, const ncclComm_t comm, void* handle);
SHOAL_NCCL(ncclResult_t, ncclCommWindowRegister, ncclComm_t comm, void* address, size_t bytes, ncclWindow_t* window,
           int flags);
SHOAL_NCCL(ncclResult_t, ncclCommWindowDeregister, ncclComm_t comm, ncclWindow_t window);
SHOAL_NCCL(ncclResult_t, ncclWinGetUserPtr, ncclComm_t comm, ncclWindow_t window, void** address);
SHOAL_NCCL(ncclResult_t, ncclCommSuspend, ncclComm_t comm, int flags);
SHOAL_NCCL(ncclResult_t, ncclCommResume, ncclComm_t comm);
SHOAL_NCCL(ncclResult_t, ncclCommMemStats, ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value);

/* A sum that first multiplies this rank's elements. It may be destroyed once the call that uses it has returned. */
SHOAL_NCCL(ncclResult_t, ncclRedOpCreatePreMulSum, ncclRedOp_t* op, void* scalar, ncclDataType_t type,
           ncclScalarResidence_t residence, ncclComm_t comm);
SHOAL_NCCL(ncclResult_t, ncclRedOpDestroy, ncclRedOp_t op, ncclComm_t comm);

/* Calls between these two progress together. Groups belong to a thread, and nest. */
SHOAL_NCCL(ncclResult_t, ncclGroupStart, void);
SHOAL_NCCL(ncclResult_t, ncclGroupEnd, void);
/* Ends a group without making its calls, and estimates their time in microseconds. */
SHOAL_NCCL(ncclResult_t, ncclGroupSimulateEnd, ncclSimInfo_t* info);

/* A count is that of one rank's part. On ordinary host memory a call is complete when it returns, or when its group
 * ends, and the stream is ignored. On any other memory it is queued on the stream. */
#define SHOAL_NCCL_COLLECTIVE(name, ...)                                                                         \
  SHOAL_NCCL(ncclResult_t, name, const void* src, void* dst, size_t count, __VA_ARGS__, ncclComm_t comm,         \
             shoalStream_t stream);                                                                              \
  SHOAL_NCCL(ncclResult_t, name##Config, const void* src, void* dst, size_t count, __VA_ARGS__, ncclComm_t comm, \
             shoalStream_t stream, const ncclCollConfig_t* config)

SHOAL_NCCL_COLLECTIVE(ncclAllReduce, ncclDataType_t type, ncclRedOp_t op);
SHOAL_NCCL_COLLECTIVE(ncclReduce, ncclDataType_t type, ncclRedOp_t op, int root);
SHOAL_NCCL_COLLECTIVE(ncclReduceScatter, ncclDataType_t type, ncclRedOp_t op);
SHOAL_NCCL_COLLECTIVE(ncclBroadcast, ncclDataType_t type, int root);
SHOAL_NCCL_COLLECTIVE(ncclAllGather, ncclDataType_t type);
SHOAL_NCCL_COLLECTIVE(ncclAlltoAll, ncclDataType_t type);
SHOAL_NCCL_COLLECTIVE(ncclGather, ncclDataType_t type, int root);
SHOAL_NCCL_COLLECTIVE(ncclScatter, ncclDataType_t type, int root);
SHOAL_NCCL(ncclResult_t, ncclBcast, void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
           shoalStream_t stream);
SHOAL_NCCL(ncclResult_t, ncclSend, const void* src, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
           shoalStream_t stream);
SHOAL_NCCL(ncclResult_t, ncclRecv, void* dst, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
           shoalStream_t stream);

/* A put writes at a byte offset in the peer's window, and then signals. A wait takes signals, and then sees the data.
 */
SHOAL_NCCL(ncclResult_t, ncclPutSignal, const void* src, size_t count, ncclDataType_t type, int peer,
           ncclWindow_t window, size_t offset, int signal, int context, unsigned int flags, ncclComm_t comm,
           shoalStream_t stream);
SHOAL_NCCL(ncclResult_t, ncclSignal, int peer, int signal, int context, unsigned int flags, ncclComm_t comm,
           shoalStream_t stream);
SHOAL_NCCL(ncclResult_t, ncclWaitSignal, int count, ncclWaitSignalDesc_t* signals, ncclComm_t comm,
           shoalStream_t stream);

/* Not offered: it returns ncclInvalidUsage, unless it asks for nothing. */
SHOAL_NCCL(ncclResult_t, ncclSetEncryption, const ncclEncryptionConfig_t* config);

/* The parameters are those of NCCL's variables that Shoal reads. Each is text, which the typed getters parse. */
SHOAL_NCCL(ncclResult_t, ncclParamBind, ncclParamHandle_t* handle, const char* key);
SHOAL_NCCL(ncclResult_t, ncclParamGetI8, ncclParamHandle_t handle, int8_t* value);
SHOAL_NCCL(ncclResult_t, ncclParamGetI16, ncclParamHandle_t handle, int16_t* value);
SHOAL_NCCL(ncclResult_t, ncclParamGetI32, ncclParamHandle_t handle, int32_t* value);
SHOAL_NCCL(ncclResult_t, ncclParamGetI64, ncclParamHandle_t handle, int64_t* value);
SHOAL_NCCL(ncclResult_t, ncclParamGetU8, ncclParamHandle_t handle, uint8_t* value);
SHOAL_NCCL(ncclResult_t, ncclParamGetU16, ncclParamHandle_t handle, uint16_t* value);
SHOAL_NCCL(ncclResult_t, ncclParamGetU32, ncclParamHandle_t handle, uint32_t* value);
SHOAL_NCCL(ncclResult_t, ncclParamGetU64, ncclParamHandle_t handle, uint64_t* value);
SHOAL_NCCL(ncclResult_t, ncclParamGetStr, ncclParamHandle_t handle, const char** value);
SHOAL_NCCL(ncclResult_t, ncclParamGet, ncclParamHandle_t handle, void* value, int room, int* length);
SHOAL_NCCL(ncclResult_t, ncclParamGetParameter, const char* key, const char** value, int* length);
SHOAL_NCCL(ncclResult_t, ncclParamGetAllParameterKeys, const char*** keys, int* count);
SHOAL_NCCL(void, ncclParamDumpAll, void);

#ifdef __cplusplus
}
#endif

#endif
