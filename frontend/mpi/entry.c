// The MPI functions that the library replaces. Each reaches the MPI's own through the profiling interface.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "communicator.h"
#include "offload.h"

#define EXPORT __attribute__((visibility("default")))

EXPORT int MPI_Allreduce(const void* send, void* receive, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  int status = offload_allreduce(send, receive, count, type, op, comm);
  return status == LEFT_TO_MPI ? PMPI_Allreduce(send, receive, count, type, op, comm) : status;
}

#if MPI_VERSION >= 4
EXPORT int MPI_Allreduce_c(const void* send, void* receive, MPI_Count count, MPI_Datatype type, MPI_Op op,
                           MPI_Comm comm) {
  int status = offload_allreduce(send, receive, count, type, op, comm);
  return status == LEFT_TO_MPI ? PMPI_Allreduce_c(send, receive, count, type, op, comm) : status;
}
#endif

// The two families' handles have nothing in common, so the wrong library would crash at the first call.
static void refuse_other_mpi(void) {
#ifdef OPEN_MPI
  const char *built_for = "Open MPI", *other = "MPICH";
#else
  const char *built_for = "MPICH", *other = "Open MPI";
#endif
  char version[8192];  // the larger of their limits
  int length;
  if (PMPI_Get_library_version(version, &length) != MPI_SUCCESS || strncmp(version, other, strlen(other)) != 0) return;
  fprintf(stderr, "shoal: libshoal-mpi.so was built for %s, but this program uses %s; run make mpi with its MPICC\n",
          built_for, other);
  exit(1);
}

static void before_start(void) {
  refuse_other_mpi();
  settings_hide();
}

static int after_start(int status) {
  settings_restore();
  return status;
}

EXPORT int MPI_Init(int* argc, char*** argv) {
  before_start();
  return after_start(PMPI_Init(argc, argv));
}

EXPORT int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  before_start();
  return after_start(PMPI_Init_thread(argc, argv, required, provided));
}

EXPORT int MPI_T_init_thread(int required, int* provided) {
  before_start();
  return after_start(PMPI_T_init_thread(required, provided));
}

static atomic_int sessions;

// This comes after the MPI's own end, whose callbacks may still make calls.
static void finish(int world_rank) {
  communicator_forget_all();
  report_counts(world_rank);
}

EXPORT int MPI_Finalize(void) {
  int rank = -1;
  if (communicator_world_is_up()) PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
  int status = PMPI_Finalize();
  if (status == MPI_SUCCESS && sessions == 0) finish(rank);
  return status;
}

#if MPI_VERSION >= 4 || defined(MPI_SESSION_NULL)
EXPORT int MPI_Session_init(MPI_Info info, MPI_Errhandler handler, MPI_Session* session) {
  before_start();
  int status = after_start(PMPI_Session_init(info, handler, session));
  if (status == MPI_SUCCESS) sessions++;
  return status;
}

EXPORT int MPI_Session_finalize(MPI_Session* session) {
  int status = PMPI_Session_finalize(session);
  if (status == MPI_SUCCESS && --sessions == 0 && !communicator_world_is_up()) finish(-1);
  return status;
}
#endif

#ifdef OPEN_MPI
// Open MPI's Fortran bindings skip the C functions above. MPICH's call them.
extern MPI_Fint mpi_fortran_in_place_ __attribute__((weak)), mpi_fortran_bottom_ __attribute__((weak));

static void* from_fortran(void* buffer) {
  if (!buffer || buffer == &mpi_fortran_bottom_) return MPI_BOTTOM;
  return buffer == &mpi_fortran_in_place_ ? MPI_IN_PLACE : buffer;
}

EXPORT void mpi_allreduce_(void* send, void* receive, MPI_Fint* count, MPI_Fint* type, MPI_Fint* op, MPI_Fint* comm,
                           MPI_Fint* error) {
  int status = MPI_Allreduce(from_fortran(send), from_fortran(receive), *count, PMPI_Type_f2c(*type), PMPI_Op_f2c(*op),
                             PMPI_Comm_f2c(*comm));
  if (error) *error = status;
}

EXPORT void mpi_finalize_(MPI_Fint* error) {
  int status = MPI_Finalize();
  if (error) *error = status;
}

// The module mpi_f08 calls these.
EXPORT __typeof__(mpi_allreduce_) ompi_allreduce_f __attribute__((alias("mpi_allreduce_")));
EXPORT __typeof__(mpi_finalize_) ompi_finalize_f __attribute__((alias("mpi_finalize_")));
#endif
