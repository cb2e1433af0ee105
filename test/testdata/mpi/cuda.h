// The few functions of CUDA's runtime that the tests use. SHOAL_TEST_CUDART names the library, or its stand-in.
#ifndef TEST_CUDA_H
#define TEST_CUDA_H

#include <dlfcn.h>

#include "check.h"

enum { kMemcpyDefault = 4 };

static inline void* cuda_function(const char* name) {
  void* library = dlopen(getenv("SHOAL_TEST_CUDART"), RTLD_NOW);
  void* function = library ? dlsym(library, name) : NULL;
  CHECK(function, "%s", dlerror());
  return function;
}

// The parameters are given in parentheses.
#define CUDA(name, parameters, ...)                                    \
  do {                                                                 \
    int code = ((int(*) parameters)cuda_function(#name))(__VA_ARGS__); \
    CHECK(code == 0, #name " returned %d", code);                      \
  } while (0)

static inline void* device_alloc(size_t bytes) {
  void* memory;
  CUDA(cudaMalloc, (void**, size_t), &memory, bytes);
  return memory;
}

// A copy from ordinary memory may return before it has reached the GPU.
static inline void device_copy(void* to, const void* from, size_t bytes) {
  CUDA(cudaMemcpy, (void*, const void*, size_t, int), to, from, bytes, kMemcpyDefault);
  CUDA(cudaStreamSynchronize, (void*), NULL);
}

#endif
