/* The GPU runtime's part in nccl.h and rccl/rccl.h. Programs count on its headers; host programs need none. */
#ifndef SHOAL_NCCL_RUNTIME_H
#define SHOAL_NCCL_RUNTIME_H

#if defined(SHOAL_RCCL_H) || defined(__HIP_PLATFORM_AMD__)

#if !defined(SHOAL_NO_GPU_HEADERS) && defined(__HIP_PLATFORM_AMD__) && __has_include(<hip/hip_runtime.h>)
#include <hip/hip_runtime.h>
#ifdef __cplusplus
#include <hip/hip_fp16.h>
#endif
#else
typedef struct ihipStream_t* hipStream_t;
typedef struct ihipEvent_t* hipEvent_t;
#endif
typedef hipStream_t shoalStream_t;
typedef hipEvent_t shoalEvent_t;

#else

#if !defined(SHOAL_NO_GPU_HEADERS) && __has_include(<cuda_runtime.h>)
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#if CUDART_VERSION >= 11000
#include <cuda_bf16.h>
#endif
#if defined(__cplusplus) && CUDART_VERSION >= 11080
#include <cuda_fp8.h>
#endif
#else
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
#endif
typedef cudaStream_t shoalStream_t;
typedef cudaEvent_t shoalEvent_t;

#endif

#endif
