// The part of the core that only the MPI front end uses. The rules of core.h hold.
#ifndef SHOAL_FOR_MPI_H
#define SHOAL_FOR_MPI_H

#include "core.h"

// An all-reduce and its communicator, as far as a selection file can ask about them.
typedef struct {
  int64_t count, bytes, ranks, hosts;
  int32_t in_place, threaded, consecutive;
} shoal_mpi_call;

typedef struct {
  uint64_t digest;  // equal for files that select alike
  // What MPICH should read instead, for the caller to free. Null if MPICH should read no file.
  char* for_mpich;
} shoal_mpi_selection;

#define SHOAL_MPI_FUNCTIONS(X)                                                                                \
  /* Makes one of MPICH's selection files the process's. */                                                   \
  X(read_selection, (const char* path, shoal_mpi_selection* selection, shoal_error* e), (path, selection, e)) \
  /* Whether that file gives the call to Shoal. */                                                            \
  X(selects, (const shoal_mpi_call* call, int* selected, shoal_error* e), (call, selected, e))                \
  /* Between a GPU and the host. It follows the default stream, and is waited for. */                         \
  X(copy, (int device, int to_device, void* to, const void* from, size_t bytes, shoal_error* e),              \
    (device, to_device, to, from, bytes, e))

// The library exports this as shoal_mpi_functions.
typedef struct {
  SHOAL_MPI_FUNCTIONS(SHOAL_CORE_MEMBER)
} shoal_for_mpi;

#endif
