#include "progress.h"

enum { IDLE_NANOSECONDS = 20000 };

static int query(void* state, MPI_Status* status) {
  (void)state;
  PMPI_Status_set_elements(status, MPI_BYTE, 0);
  return PMPI_Status_set_cancelled(status, 0);
}

static int release(void* state) {
  (void)state;
  return MPI_SUCCESS;
}

static int cancel(void* state, int complete) {
  (void)state, (void)complete;
  return MPI_SUCCESS;
}

// Tests a request that nothing completes. A probe would not do: one that finds a message returns without progress.
static int advance(void* argument) {
  progress* p = argument;
  int done;
  if (p->request == MPI_REQUEST_NULL) PMPI_Grequest_start(query, release, cancel, NULL, &p->request);
  PMPI_Test(&p->request, &done, MPI_STATUS_IGNORE);
  return 0;
}

void progress_begin(progress* p) {
  *p = (progress){{.idle = advance, .idle_argument = p, .idle_ns = IDLE_NANOSECONDS}, MPI_REQUEST_NULL};
}

void progress_end(progress* p) {
  if (p->request == MPI_REQUEST_NULL) return;
  PMPI_Grequest_complete(p->request);
  PMPI_Wait(&p->request, MPI_STATUS_IGNORE);
}
