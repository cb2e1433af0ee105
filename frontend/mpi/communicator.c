#include "communicator.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, communicator) all;
static atomic_int key = MPI_KEYVAL_INVALID;

// Looking up an attribute would show in the time of a small call. Handles are reused, so any freeing ends the cache.
static atomic_ulong freed;
static _Thread_local struct {
  MPI_Comm handle;
  communicator* found;
  unsigned long freed;
} cache __attribute__((tls_model("initial-exec")));

static void close_shadow(const shoal_core* core, shadow* sh) {
  shoal_error error;
  if (sh->handle && core->close(sh->handle, &error) != SHOAL_OK) report_warning("closing a communicator", &error);
  free(sh->failure);
}

static void forget(communicator* c) {
  freed++;
  pthread_mutex_lock(&lock);
  LIST_REMOVE(c, link);
  pthread_mutex_unlock(&lock);
  close_shadow(c->core, &c->gpu);
  close_shadow(c->core, &c->host);
  free(c->bad_settings);
  free(c);
}

static int on_free(MPI_Comm comm, int keyval, void* value, void* extra) {
  (void)comm, (void)keyval, (void)extra;
  forget(value);
  return MPI_SUCCESS;
}

// A duplicate does not inherit the attribute: its calls are independent of the original's.
static int create_key(void) {
  int status = MPI_SUCCESS, created = MPI_KEYVAL_INVALID;
  pthread_mutex_lock(&lock);
  if (key == MPI_KEYVAL_INVALID) {
    status = PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_free, &created, NULL);
    key = created;
  }
  pthread_mutex_unlock(&lock);
  return status;
}

static int attach(MPI_Comm comm, communicator** result) {
  communicator* c = *result = calloc(1, sizeof *c);
  if (!c) return report_failure(comm, &(shoal_error){"out of memory"});
  int inter;
  PMPI_Comm_test_inter(comm, &inter);
  *c = (communicator){.mpi = comm, .inter = inter};
  PMPI_Comm_rank(comm, &c->rank);
  PMPI_Comm_size(comm, &c->size);
  pthread_mutex_lock(&lock);
  LIST_INSERT_HEAD(&all, c, link);
  pthread_mutex_unlock(&lock);
  return PMPI_Comm_set_attr(comm, key, c);
}

communicator* communicator_recent(MPI_Comm comm) {
  return cache.handle == comm && cache.freed == freed ? cache.found : NULL;
}

int communicator_find(MPI_Comm comm, communicator** result) {
  if ((*result = communicator_recent(comm))) return MPI_SUCCESS;
  int known = 0, status = key == MPI_KEYVAL_INVALID ? create_key() : MPI_SUCCESS;
  if (status == MPI_SUCCESS) status = PMPI_Comm_get_attr(comm, key, result, &known);
  if (status == MPI_SUCCESS && !known) status = attach(comm, result);
  if (status == MPI_SUCCESS) cache.handle = comm, cache.found = *result, cache.freed = freed;
  return status;
}

bool communicator_world_is_up(void) {
  int initialized = 0, finalized = 0;
  PMPI_Initialized(&initialized);
  PMPI_Finalized(&finalized);
  return initialized && !finalized;
}

void communicator_forget_all(void) {
  while (!LIST_EMPTY(&all)) forget(LIST_FIRST(&all));
  key = MPI_KEYVAL_INVALID;
}
