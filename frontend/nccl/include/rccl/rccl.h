/* Shoal's declaration of the RCCL interface: NCCL's with HIP streams, and a few more functions. */
#ifndef SHOAL_RCCL_H
#define SHOAL_RCCL_H

#include "../nccl.h"

#define RCCL_BFLOAT16 1
#define RCCL_FLOAT8 1
#define RCCL_GATHER_SCATTER 1
#define RCCL_ALLTOALLV 1

/* The names of RCCL 2.21. */
#define ncclFp8E4M3 ncclFloat8e4m3
#define ncclFp8E5M2 ncclFloat8e5m2

typedef int mscclAlgoHandle_t;

#ifdef __cplusplus
extern "C" {
#endif

/* Counts and offsets are in elements, one for each rank. */
SHOAL_NCCL(ncclResult_t, ncclAlltoAllv, const void* src, const size_t srcCounts[], const size_t srcOffsets[], void* dst,
           const size_t dstCounts[], const size_t dstOffsets[], ncclDataType_t type, ncclComm_t comm,
           shoalStream_t stream);

/* Older names of ncclAlltoAll and ncclAlltoAllv. */
SHOAL_NCCL(ncclResult_t, ncclAllToAll, const void* src, void* dst, size_t count, ncclDataType_t type, ncclComm_t comm,
           shoalStream_t stream);
SHOAL_NCCL(ncclResult_t, ncclAllToAllv, const void* src, const size_t srcCounts[], const size_t srcOffsets[], void* dst,
           const size_t dstCounts[], const size_t dstOffsets[], ncclDataType_t type, ncclComm_t comm,
           shoalStream_t stream);

/* Each rank combines the result with count elements of its own, by the same operation. They must not overlap dst. */
SHOAL_NCCL(ncclResult_t, ncclAllReduceWithBias, const void* src, void* dst, size_t count, ncclDataType_t type,
           ncclRedOp_t op, ncclComm_t comm, shoalStream_t stream, const void* bias);

/* Not offered: these return ncclInvalidUsage. */
SHOAL_NCCL(ncclResult_t, mscclLoadAlgo, const char* path, mscclAlgoHandle_t* algorithm, int rank);
SHOAL_NCCL(ncclResult_t, mscclRunAlgo, const void* src, const size_t srcCounts[], const size_t srcOffsets[], void* dst,
           const size_t dstCounts[], const size_t dstOffsets[], size_t count, ncclDataType_t type, int root, int peer,
           ncclRedOp_t op, mscclAlgoHandle_t algorithm, ncclComm_t comm, shoalStream_t stream);
SHOAL_NCCL(ncclResult_t, mscclUnloadAlgo, mscclAlgoHandle_t algorithm);

#ifdef __cplusplus
}
#endif

#endif
