// What a communicator holds on its GPU, and giving that back for a while.
#include "group.h"

static ncclResult_t run_suspend(job* j) {
  TRY(CORE(suspend, j->comm->handle, &j->wait));
  change_state(j->comm, WORKING, SUSPENDED);
  return ncclSuccess;
}

static ncclResult_t run_resume(job* j) {
  TRY(CORE(resume, j->comm->handle, &j->wait));
  change_state(j->comm, SUSPENDED, WORKING);
  return ncclSuccess;
}

static ncclResult_t suspend(ncclComm_t comm, int flags) {
  TRY(check_comm(comm, WORKING));
  return flags & NCCL_SUSPEND_MEM ? submit_plain_job(comm, run_suspend, ORDINARY) : ncclSuccess;
}

static ncclResult_t resume(ncclComm_t comm) {
  TRY(check_comm(comm, WORKING | SUSPENDED));
  if (comm->state == SUSPENDED) return submit_plain_job(comm, run_resume, ORDINARY);
  return fail(ncclInvalidUsage, "the communicator is not suspended; resume it only after ncclCommSuspend");
}

EXPORT(ncclResult_t, ncclCommSuspend, ncclComm_t comm, int flags) { return note_in_group(suspend(comm, flags)); }

EXPORT(ncclResult_t, ncclCommResume, ncclComm_t comm) { return note_in_group(resume(comm)); }

EXPORT(ncclResult_t, ncclCommMemStats, ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value) {
  TRY(check_comm(comm, WORKING | SUSPENDED | REVOKED));
  TRY(check_pointer(value, "the value"));
  shoal_gpu_memory_use use;
  TRY(CORE(gpu_memory, comm->handle, &use));
  const uint64_t values[] = {
      [ncclStatGpuMemSuspend] = use.suspendable,
      [ncclStatGpuMemSuspended] = use.suspended,
      [ncclStatGpuMemPersist] = use.persistent,
      [ncclStatGpuMemTotal] = use.suspendable + use.persistent,
  };
  if ((unsigned)stat >= sizeof values / sizeof *values) {
    return fail(ncclInvalidArgument, "there is no statistic %d; pass one of ncclCommMemStat_t", (int)stat);
  }
  *value = values[stat];
  return ncclSuccess;
}
