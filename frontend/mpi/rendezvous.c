#include "rendezvous.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"
#include "names.h"
#include "progress.h"

// How many communicators a process joins before further ones must show that they are worth it.
enum { FEW_COMMUNICATORS = 16 };
static atomic_int joined;

// Ranks cannot go on alike without memory for these few bytes, or without the MPI.
static void require(communicator* c, bool condition) {
  if (condition) return;
  fputs("shoal: the ranks cannot agree on an offload, because memory has run out or MPI has failed\n", stderr);
  PMPI_Abort(c->mpi, 1);
  abort();
}

static shoal_error* new_error(communicator* c) {
  shoal_error* error = calloc(1, sizeof *error);
  require(c, error);
  return error;
}

// Returns the error of the lowest rank that has one, or null.
static shoal_error* first_error(communicator* c, const shoal_error* mine) {
  int first = mine ? c->rank : c->size;
  require(c, PMPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, c->mpi) == MPI_SUCCESS);
  if (first == c->size) return NULL;
  shoal_error* error = new_error(c);
  if (mine) fail(error, "rank %d: %s", c->rank, mine->message);
  require(c, PMPI_Bcast(error, sizeof *error, MPI_BYTE, first, c->mpi) == MPI_SUCCESS);
  return error;
}

// A value and its complement have no bit in common after a bitwise or, unless ranks differ.
typedef struct {
  uint64_t value, complement;
} compared;

static compared compare(uint64_t value) { return (compared){value, ~value}; }
static bool differs(compared c) { return c.value & c.complement; }

static int by_value(const void* a, const void* b) { return memcmp(a, b, sizeof(uint64_t)); }

static int count_runs(const uint64_t* values, int count) {
  int runs = 1;
  for (int i = 1; i < count; i++) runs += values[i] != values[i - 1];
  return runs;
}

// Only a selection file asks how the ranks are spread.
static void count_hosts(communicator* c, uint64_t mine) {
  uint64_t* hosts = malloc(c->size * sizeof *hosts);
  require(c, hosts && PMPI_Allgather(&mine, 1, MPI_UINT64_T, hosts, 1, MPI_UINT64_T, c->mpi) == MPI_SUCCESS);
  int runs = count_runs(hosts, c->size);
  qsort(hosts, c->size, sizeof *hosts, by_value);
  c->last_call.hosts = count_runs(hosts, c->size);
  c->last_call.consecutive = c->last_call.hosts == runs;
  free(hosts);
}

void rendezvous_introduce(communicator* c) {
  const settings* s = settings_get();
  uint64_t host = machine_name_hash();
  int threads = MPI_THREAD_SINGLE;
  if (communicator_world_is_up()) PMPI_Query_thread(&threads);
  struct {
    compared policy, file, host;
    uint64_t invalid, gpu, rdma, many, threaded;
  } any = {compare(s->policy),
           compare(s->digest),
           compare(host),
           !s->valid,
           machine_has_gpu(),
           machine_has_rdma(),
           joined >= FEW_COMMUNICATORS,
           threads == MPI_THREAD_MULTIPLE};
  require(c, PMPI_Allreduce(MPI_IN_PLACE, &any, sizeof any / 8, MPI_UINT64_T, MPI_BOR, c->mpi) == MPI_SUCCESS);

  c->introduced = true;
  c->several_hosts = differs(any.host);
  c->any_gpu = any.gpu;
  c->stage_for_mpi = any.gpu && !machine_mpi_takes_gpu_memory();
  c->any_rdma = any.rdma;
  c->one_of_many = any.many;
  c->last_call = (shoal_mpi_call){.ranks = c->size, .hosts = 1, .threaded = any.threaded, .consecutive = true};
  if (any.invalid) {
    c->bad_settings = first_error(c, s->valid ? NULL : &s->error);
  } else if (differs(any.policy) || differs(any.file)) {
    fail(c->bad_settings = new_error(c),
         "the ranks differ in MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM or in MPIR_CVAR_COLL_SELECTION_TUNING_JSON_FILE's "
         "file; give all the same");
  } else if (s->policy == BY_FILE && c->several_hosts) {
    count_hosts(c, host);
  }
}

// Does all that can fail on one rank alone, which would leave the others waiting for it.
static bool prepare(communicator* c, shoal_id* id, shoal_error* error) {
  c->core = shoal_load_core(error);
  // Logging also checks Shoal's settings.
  if (!c->core || c->core->log(SHOAL_LOG_TRACE, "INIT", "joining for MPI_Allreduce", error) != SHOAL_OK) return false;
  return c->rank != 0 || c->size == 1 || c->core->new_id(id, error) == SHOAL_OK;
}

void rendezvous_join(communicator* c, shadow* sh, int device) {
  shoal_membership membership = {.rank = c->rank, .size = c->size, .device = device};
  shoal_error error;
  sh->device = device;
  if ((sh->failure = first_error(c, prepare(c, &membership.id, &error) ? NULL : &error))) return;
  require(c, PMPI_Bcast(&membership.id, sizeof membership.id, MPI_BYTE, 0, c->mpi) == MPI_SUCCESS);

  char name[MPI_MAX_OBJECT_NAME];
  names_of_communicator(c, name);
  int* job_ranks = names_of_ranks(c);
  membership.name = name, membership.job_ranks = job_ranks;

  progress p;
  progress_begin(&p);
  // All ranks are here, so this wait can have an end. It allows for compiling a GPU's kernels.
  if (!getenv("SHOAL_TIMEOUT")) p.wait.timeout_ns = (device == HOST_MEMORY ? 60 : 600) * 1000000000LL;
  bool ok = c->core->join(&membership, &p.wait, &sh->handle, &error) == SHOAL_OK;
  progress_end(&p);
  free(job_ranks);
  if ((sh->failure = first_error(c, ok ? NULL : &error)) && ok) {
    c->core->close(sh->handle, &error);
    sh->handle = 0;
  }
  joined++;
}
