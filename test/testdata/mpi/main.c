// Runs the scenarios that the arguments name.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>

#include "check.h"

int rank, ranks;

static _Thread_local const void* watched;
static _Thread_local int calls;

void watch(const void* receive) { watched = receive, calls = 0; }
int watched_calls(void) { return calls; }

int PMPI_Allreduce(const void* send, void* receive, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  __typeof__(PMPI_Allreduce)* real = dlsym(RTLD_NEXT, "PMPI_Allreduce");
  calls += receive == watched;
  return real(send, receive, count, type, op, comm);
}

#if MPI_VERSION >= 4
int PMPI_Allreduce_c(const void* send, void* receive, MPI_Count count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  __typeof__(PMPI_Allreduce_c)* real = dlsym(RTLD_NEXT, "PMPI_Allreduce_c");
  calls += receive == watched;
  return real(send, receive, count, type, op, comm);
}
#endif

// MPICH has no setting that makes it yield, and tests have more ranks than cores.
unsigned ucp_worker_progress(void* worker) {
  static unsigned (*real)(void*);
  if (!real) real = dlsym(dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD), "ucp_worker_progress");
  unsigned events = real(worker);
  if (!events) sched_yield();
  return events;
}

void allreduce(carrier by, const void* send, void* receive, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  char name[MPI_MAX_OBJECT_NAME];
  int length;
  MPI_Type_get_name(type, name, &length);
  watch(receive);
  CHECK(MPI_Allreduce(send, receive, count, type, op, comm) == MPI_SUCCESS, "%d of %s", count, name);
  CHECK(calls == (by == BY_MPI), "the MPI's own routine got %d of %s %d times", count, name, calls);
}

void sum(carrier by, int count, MPI_Comm comm) {
  int me, size, *in = malloc(count * sizeof *in), *out = calloc(count, sizeof *out);
  MPI_Comm_rank(comm, &me);
  MPI_Comm_size(comm, &size);
  for (int i = 0; i < count; i++) in[i] = i + me + 1;
  allreduce(by, in, out, count, MPI_INT, MPI_SUM, comm);
  for (int i = 0; i < count; i++) CHECK(out[i] == size * i + size * (size + 1) / 2, "element %d is %d", i, out[i]);
  free(in);
  free(out);
}

int main(int argc, char** argv) {
  bool has_world = strcmp(argv[1], "sessions") != 0;
  if (has_world) {
    int level;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  }
  for (int i = 1; i < argc; i++) {
    void (*scenario)(void) = dlsym(RTLD_DEFAULT, argv[i]);
    CHECK(scenario, "there is no scenario %s", argv[i]);
    scenario();
  }
  if (has_world) MPI_Finalize();
  printf("rank %d is right\n", rank);
  return 0;
}
