// Ending communicators, gently or at once.
#include "group.h"
#include "handler.h"

static ncclResult_t abort_comm(ncclComm_t comm);
static ncclResult_t run_revoke(ncclComm_t comm);

// A handler that has interrupted the library, or an exit that it began, cannot wait for the interrupted call to end.
// So another thread ends the communicator, and completes that if the handler ever returns.
static ncclResult_t end_comm(ncclComm_t comm, ncclResult_t (*usually)(ncclComm_t),
                             ncclResult_t (*from_handler)(ncclComm_t)) {
  if (!comm) return ncclSuccess;
  return in_handler() || reentered() ? end_from_handler(comm, from_handler) : note_in_group(usually(comm));
}

// It waits for no other rank: PyTorch finalizes its communicators one by one, in an order that ranks need not share.
static ncclResult_t run_finalize(job* j) {
  ncclResult_t result = CORE(close, j->comm->handle);
  j->comm->handle = 0;
  return result;
}

static ncclResult_t finalize(ncclComm_t comm) {
  TRY(check_comm(comm, WORKING | SUSPENDED));
  TRY(check_health(comm));
  if (!change_state(comm, WORKING | SUSPENDED, FINALIZED)) return check_comm(comm, WORKING);
  return submit_plain_job(comm, run_finalize, FINALIZING);
}

EXPORT(ncclResult_t, ncclCommFinalize, ncclComm_t comm) { return end_comm(comm, finalize, run_revoke); }

static ncclResult_t run_free(job* j) { return free_comm(j->comm); }

static ncclResult_t destroy(ncclComm_t comm) {
  TRY(check_comm(comm, ALIVE));
  if (comm->state == STARTING) TRY(check_comm(comm, STARTED | FAILED));
  if (!change_state(comm, ALIVE, ENDING)) return check_comm(comm, ALIVE);
  return submit_plain_job(comm, run_free, FREEING);
}

EXPORT(ncclResult_t, ncclCommDestroy, ncclComm_t comm) { return end_comm(comm, destroy, abort_comm); }

// The core's abort fails every rank. Many programs abort as their way to exit, so a rank with nothing under way spares
// the peers that are still finishing. One that needs it later learns that it has left.
static void interrupt(ncclComm_t comm) {
  shoal_error ignored;  // it has not started, or is closed
  int idle = 0;
  comm->interrupted = true;
  if (comm->callers == 0 && comm->jobs == 0) core->idle(comm->handle, &idle, &ignored);
  if (!idle) core->abort(comm->handle, &ignored);
  comm->peers_told = true;
}

void revoke_comm(ncclComm_t comm) {
  change_state(comm, WORKING | SUSPENDED, REVOKED);
  interrupt(comm);
}

static ncclResult_t run_revoke(ncclComm_t comm) {
  TRY(check_comm(comm, WORKING | SUSPENDED));
  revoke_comm(comm);
  return ncclSuccess;
}

EXPORT(ncclResult_t, ncclCommRevoke, ncclComm_t comm, int flags) {
  if (!comm) return ncclSuccess;
  if (flags != NCCL_REVOKE_DEFAULT)
    return fail(ncclInvalidArgument, "the flags are %d; pass NCCL_REVOKE_DEFAULT", flags);
  return in_handler() || reentered() ? end_from_handler(comm, run_revoke) : run_revoke(comm);
}

// In a group the freeing waits for the end, when the kernels of all its aborted communicators are on their way out.
static ncclResult_t abort_comm(ncclComm_t comm) {
  TRY(check_comm(comm, ALIVE | ENDING));
  bool first = change_state(comm, ALIVE, ENDING);  // or else it hurries another thread's ncclCommDestroy
  cancel_jobs(comm);
  interrupt(comm);
  return first ? submit_plain_job(comm, run_free, FREEING) : ncclSuccess;
}

EXPORT(ncclResult_t, ncclCommAbort, ncclComm_t comm) { return end_comm(comm, abort_comm, abort_comm); }
