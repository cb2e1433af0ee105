// A communicator's memory and states, and the functions that ask about it.
#include "comm.h"

#include <stdlib.h>
#include <string.h>

// Memory is never given back, and is reused only after this many more communicators have ended. So a call that races
// with an abort, or uses a stale handle, finds a communicator that says so.
#define QUARANTINE 1024

static pthread_mutex_t freed_lock = PTHREAD_MUTEX_INITIALIZER;
static ncclComm_t oldest_freed, newest_freed;
static int freed_count;

static ncclComm_t take_memory(void) {
  ncclComm_t comm = NULL;
  lock(&freed_lock);
  if (freed_count > QUARANTINE) {
    comm = oldest_freed;
    oldest_freed = comm->next_freed;
    freed_count--;
  }
  unlock(&freed_lock);
  return comm ? comm : malloc(sizeof *comm);
}

static void quarantine(ncclComm_t comm) {
  lock(&freed_lock);
  *(freed_count++ ? &newest_freed->next_freed : &oldest_freed) = comm;
  newest_freed = comm;
  unlock(&freed_lock);
}

ncclResult_t new_comm(const options* chosen, int device, bool has_gpu, ncclComm_t* made) {
  ncclComm_t comm = take_memory();
  if (!comm) return out_of_memory();
  *comm = (struct ncclComm){
      .magic = COMM_MAGIC,
      .state = STARTING,
      .device = device,
      .has_gpu = has_gpu,
      .options = *chosen,
      .lock = PTHREAD_MUTEX_INITIALIZER,
      .changed = PTHREAD_COND_INITIALIZER,
  };
  *made = comm;
  return ncclSuccess;
}

#define FREE_LIST(first)     \
  while (first) {            \
    void* freed = (first);   \
    (first) = (first)->next; \
    free(freed);             \
  }

ncclResult_t free_comm(ncclComm_t comm) {
  lock(&comm->lock);
  while (comm->jobs > 0) pthread_cond_wait(&comm->changed, &comm->lock);
  unlock(&comm->lock);
  ncclResult_t result = comm->handle ? CORE(close, comm->handle) : ncclSuccess;

  lock(&comm->lock);
  shoal_error ignored;
  for (const registration* r = comm->registrations; r; r = r->next) {
    if (r->is_window && r->in_core) core->release_window(r->in_core, &ignored);
  }
  FREE_LIST(comm->registrations);
  FREE_LIST(comm->sums);
  free(comm->diagnosis);
  comm->diagnosis = NULL;
  comm->state = FREED;
  unlock(&comm->lock);
  quarantine(comm);
  return result;
}

bool change_state(ncclComm_t comm, comm_state from, comm_state to) {
  lock(&comm->lock);
  bool allowed = comm->state & from;
  if (allowed) comm->state = to;
  unlock(&comm->lock);
  return allowed;
}

void stick(ncclComm_t comm, ncclResult_t result, const char* diagnosis) {
  lock(&comm->lock);
  if (comm->state & (STARTING | STARTED)) {
    comm->failure = result;
    comm->diagnosis = strdup(diagnosis);
    comm->state = FAILED;
  }
  unlock(&comm->lock);
}

static ncclResult_t recall_failure(ncclComm_t comm) {
  lock(&comm->lock);
  ncclResult_t result = recall(comm->failure, comm->diagnosis ? comm->diagnosis : "the communicator has failed");
  unlock(&comm->lock);
  return result;
}

static bool in_progress(ncclComm_t comm) {
  comm_state state = comm->state;
  return state == STARTING || (state & STARTED && !comm->options.blocking && comm->jobs > 0);
}

// NCCL hands out a child only once it is complete, so programs do not expect to have to poll it.
static void await_birth(ncclComm_t comm) {
  lock(&comm->lock);
  while (comm->being_derived) pthread_cond_wait(&comm->changed, &comm->lock);
  unlock(&comm->lock);
}

ncclResult_t check_comm_slowly(ncclComm_t comm, comm_state accepted) {
  if (forked) return refuse_forked();
  if (!comm || comm->magic != COMM_MAGIC) {
    return fail(ncclInvalidArgument, "%p is not a communicator; pass one that this library made", (void*)comm);
  }
  if (!(accepted & STARTING)) {
    await_birth(comm);
    if (in_progress(comm)) {
      return fail(ncclInvalidArgument,
                  "the communicator is not ready; end the group that makes it, and poll ncclCommGetAsyncError until "
                  "it no longer gives ncclInProgress");
    }
  }
  comm_state state = comm->state;
  if (state & accepted) return ncclSuccess;
  switch (state) {
    case FAILED:
      return recall_failure(comm);
    case SUSPENDED:
      return fail(ncclInvalidUsage, "the communicator is suspended; call ncclCommResume first");
    case REVOKED:
      return fail(ncclInvalidUsage, "the communicator is revoked; split, shrink or destroy it");
    case FINALIZED:
      return fail(ncclInvalidArgument, "the communicator is finalized; destroy it");
    default:
      return fail(ncclInvalidArgument, "the communicator has been destroyed or aborted; make a new one");
  }
}

ncclResult_t check_health(ncclComm_t comm) {
  shoal_error error;
  int status = core->health(comm->handle, &error);
  // Another thread may have revoked or closed it meanwhile, which is no failure.
  if (status == SHOAL_OK || comm->state & (REVOKED | FINALIZED | ENDING | FREED)) return ncclSuccess;
  if (atomic_exchange(&comm->failure_logged, true)) return recall(result_of(status), error.message);
  return fail_with(status, &error);
}

EXPORT(ncclResult_t, ncclCommGetAsyncError, ncclComm_t comm, ncclResult_t* error) {
  TRY(check_comm(comm, ALIVE | ENDING));
  TRY(check_pointer(error, "the error"));
  // A job's failure sticks before the job ends, so this order misses none.
  if (in_progress(comm)) {
    *error = ncclInProgress;
  } else if (comm->state == FAILED) {
    *error = recall_failure(comm);
  } else {
    *error = comm->state & (WORKING | SUSPENDED) ? check_health(comm) : ncclSuccess;
  }
  return ncclSuccess;
}

static ncclResult_t check_query(ncclComm_t comm, const int* answer) {
  TRY(check_comm(comm, STARTED));
  return check_pointer(answer, "the answer");
}

EXPORT(ncclResult_t, ncclCommCount, const ncclComm_t comm, int* size) {
  TRY(check_query(comm, size));
  *size = comm->size;
  return ncclSuccess;
}

EXPORT(ncclResult_t, ncclCommUserRank, const ncclComm_t comm, int* rank) {
  TRY(check_query(comm, rank));
  *rank = comm->rank;
  return ncclSuccess;
}

EXPORT(ncclResult_t, ncclCommCuDevice, const ncclComm_t comm, int* device) {
  TRY(check_query(comm, device));
  *device = comm->device;
  return ncclSuccess;
}
