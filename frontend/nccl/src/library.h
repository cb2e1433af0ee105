// What every file of the library needs: the core, errors, and a way to export a function.
#ifndef SHOAL_NCCL_LIBRARY_H
#define SHOAL_NCCL_LIBRARY_H

#define SHOAL_NO_GPU_HEADERS
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "../include/rccl/rccl.h"
#include "loader.h"

// Starts the definition of an exported function. The name itself is weak, so that a profiler can take it.
#define EXPORT(result, name, ...)                                                          \
  __attribute__((visibility("default"), weak, alias("p" #name))) result name(__VA_ARGS__); \
  __attribute__((visibility("default"))) result p##name(__VA_ARGS__)

#define TRY(expression)                     \
  do {                                      \
    ncclResult_t tried = (expression);      \
    if (tried != ncclSuccess) return tried; \
  } while (0)

// Set once load_core has succeeded, and so wherever there is a communicator.
extern const shoal_core* _Atomic core;
// The process is a child of one that had called load_core. Its locks may be held by threads that it lacks.
extern bool forked;

ncclResult_t load_core(void);
ncclResult_t refuse_forked(void);

// The library takes all its locks with these.
void lock(pthread_mutex_t* mutex);
void unlock(pthread_mutex_t* mutex);
// Whether the caller is a signal handler that has interrupted the library or the core. What it interrupted may hold
// any lock, and cannot go on before the handler returns.
bool reentered(void);
// Starts a thread that takes none of the program's signals. Returns an errno.
int start_thread(pthread_t* thread, void* (*run)(void*), void* argument);

// These make the text the process's last error, and log it. The first two return the result.
ncclResult_t fail(ncclResult_t result, const char* format, ...) __attribute__((cold, format(printf, 2, 3)));
ncclResult_t fail_with(int status, const shoal_error* error) __attribute__((cold));
ncclResult_t out_of_memory(void);
// As fail, for an error that has been logged before.
ncclResult_t recall(ncclResult_t result, const char* text);
// The text of the calling thread's own last error.
const char* thread_error(void);
void inform(const char* subsystem, const char* format, ...) __attribute__((format(printf, 2, 3)));

ncclResult_t result_of(int status);

static inline ncclResult_t from_core(int status, const shoal_error* error) {
  return status == SHOAL_OK ? ncclSuccess : fail_with(status, error);
}

// Calls the core, and turns its status into a result.
#define CORE(function, ...)                                           \
  ({                                                                  \
    shoal_error core_error;                                           \
    from_core(core->function(__VA_ARGS__, &core_error), &core_error); \
  })

static inline ncclResult_t check_pointer(const void* pointer, const char* role) {
  return pointer ? ncclSuccess : fail(ncclInvalidArgument, "the pointer to %s is null; pass its address", role);
}

static inline ncclResult_t check_type(ncclDataType_t type) {
  if ((unsigned)type < ncclNumTypes) return ncclSuccess;
  return fail(ncclInvalidArgument, "there is no data type %d; pass one of ncclDataType_t", (int)type);
}

static inline size_t type_bytes(ncclDataType_t type) {
  static const unsigned char bytes[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return bytes[type];
}

#endif
