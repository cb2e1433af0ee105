// Aborts, lost ranks, mismatches and forks. None may hang.
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "harness.h"

// The failure of a call on a stream comes later.
static ncclResult_t sum_and_wait(rank* r, size_t count) {
  int* values = new_ints(count, 0);
  ncclResult_t result = ncclAllReduce(values, values, count, ncclInt, ncclSum, r->comm, r->stream);
  synchronize(r->stream);
  return result == ncclSuccess ? settle(r->comm) : result;
}

static void killed(rank* r) {
  check_sum(r->comm, r->stream);
  barrier(r);
  if (r->rank == 2) raise(SIGKILL);
  GIVES(sum_and_wait(r, 10), ncclRemoteError, "rank 2");
  GIVES(settle(r->comm), ncclRemoteError, "killed");
  GIVES(ncclCommFinalize(r->comm), ncclRemoteError, "rank 2");
  ncclComm_t survivors;
  OK(ncclCommShrink(r->comm, (int[]){2}, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
  check_sum(survivors, r->stream);
  OK(ncclCommAbort(r->comm));
  r->comm = survivors;
}

CASE(a_killed_rank_is_named_in_forked_processes) { in_processes(4, killed, 2); }

static void killed_while_idle(rank* r) {
  check_sum(r->comm, r->stream);
  barrier(r);
  if (r->rank == 1) raise(SIGKILL);
  for (int i = 0; i < 2; i++) GIVES(await_failure(r->comm), ncclRemoteError, "rank 1");
}

CASE(polling_finds_a_killed_rank_in_forked_processes) { in_processes(2, killed_while_idle, 1); }

static void mismatched(rank* r) { GIVES(sum_and_wait(r, r->rank == 1 ? 11 : 10), ncclInvalidUsage, "11 x int32"); }

CASE(a_mismatch_is_named) { in_threads(3, mismatched); }

static void late(rank* r) {
  if (r->rank == 0) GIVES(sum_and_wait(r, 10), ncclRemoteError, "rank 1");
  if (r->rank == 1) GIVES(await_failure(r->comm), ncclRemoteError, "has not made");
}

CASE(a_late_rank_is_named) {
  setenv("SHOAL_TIMEOUT", "3s", 1);
  in_threads(2, late);
}

// As PyTorch's watchdog does it: from another thread, inside a group. It aborts what the pointer holds, once it is set.
static void* watchdog(void* argument) {
  ncclComm_t volatile* comm = argument;
  while (!*comm) pause_briefly();
  usleep(200000);
  OK(ncclGroupStart());
  OK(ncclCommAbort(*comm));
  OK(ncclGroupEnd());
  return NULL;
}

static pthread_t watch(ncclComm_t* comm) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, watchdog, comm) == 0);
  return thread;
}

static void aborted_call(rank* r) {
  if (r->rank == 0) {
    int* value = new_ints(1, 0);
    pthread_t thread = watch(&r->comm);
    ncclResult_t result = ncclRecv(value, 1, ncclInt, 1, r->comm, r->stream);
    CHECK(result != ncclSuccess || emulated());
    synchronize(r->stream);
    pthread_join(thread, NULL);
    GIVES(ncclRecv(value, 1, ncclInt, 1, r->comm, r->stream), ncclInvalidArgument, "destroyed or aborted");
    r->comm = NULL;
  }
  barrier(r);
  if (r->rank == 1) GIVES(sum_and_wait(r, 1), ncclRemoteError, "rank 0");
}

CASE(abort_ends_a_call) { in_threads(2, aborted_call); }

// Rank 0 leaves at once, while the others still have work among themselves.
static void aborting_to_exit(rank* r) {
  check_sum(r->comm, r->stream);
  if (r->rank == 0) OK(ncclCommAbort(r->comm));
  if (r->rank == 0) r->comm = NULL;
  barrier(r);
  usleep(200000);
  int* value = new_ints(1, r->rank);
  if (r->rank == 1) OK(ncclSend(value, 1, ncclInt, 2, r->comm, r->stream));
  if (r->rank == 2) OK(ncclRecv(value, 1, ncclInt, 1, r->comm, r->stream));
  synchronize(r->stream);
  CHECK(*value == (r->rank > 0));
}

CASE(an_idle_abort_spares_the_others) { in_threads(3, aborting_to_exit); }

CASE(abort_ends_a_start) {
  ncclUniqueId id;
  ncclComm_t comm = NULL;
  OK(ncclGetUniqueId(&id));
  pthread_t thread = watch(&comm);
  CHECK(ncclCommInitRank(&comm, 2, id, 0) == ncclRemoteError && !comm);
  pthread_join(thread, NULL);

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  OK(ncclGetUniqueId(&id));
  GIVES(ncclCommInitRankConfig(&comm, 2, id, 1, &config), ncclInProgress, "");
  OK(ncclCommAbort(comm));
}

static void aborted_child(rank* r) {
  if (r->rank < 2) {
    ncclComm_t child;
    pthread_t thread = watch(&r->comm);
    CHECK(ncclSuccess != (r->rank ? ncclCommSplit(r->comm, 0, 0, &child, NULL)
                                  : ncclCommShrink(r->comm, (int[]){1}, 1, &child, NULL, NCCL_SHRINK_DEFAULT)));
    CHECK(!child);
    pthread_join(thread, NULL);
    r->comm = NULL;
  }
  barrier(r);
}

CASE(abort_ends_a_split_and_a_shrink) { in_threads(3, aborted_child); }

CASE(a_failed_start_sticks) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm;
  int size;
  GIVES(ncclCommInitRankConfig(&comm, 2, (ncclUniqueId){"rubbish"}, 0, &config), ncclInProgress, "");
  ncclResult_t failure = settle(comm);
  CHECK(failure != ncclSuccess);
  GIVES(ncclGetVersion(NULL), ncclInvalidArgument, "null");
  GIVES(ncclCommCount(comm, &size), failure, "not an ID");
  OK(ncclCommAbort(comm));
}

static void revoked_in_a_group(rank* r) {
  OK(ncclGroupStart());
  OK(ncclRecv(new_ints(1, 0), 1, ncclInt, 1 - r->rank, r->comm, r->stream));
  OK(ncclCommRevoke(r->comm, NCCL_REVOKE_DEFAULT));
  GIVES(ncclGroupEnd(), ncclInvalidUsage, "revoked");
}

CASE(revoke_drops_waiting_calls) { in_threads(2, revoked_in_a_group); }

static void* receive_in_vain(void* argument) {
  rank* r = argument;
  ncclResult_t result = ncclRecv(new_ints(1, 0), 1, ncclInt, 1, r->comm, r->stream);
  CHECK(result != ncclSuccess || emulated());
  synchronize(r->stream);
  return NULL;
}

static void revoking(rank* r) {
  pthread_t thread;
  if (r->rank == 0) CHECK(pthread_create(&thread, NULL, receive_in_vain, r) == 0);
  usleep(200000);
  OK(ncclCommRevoke(r->comm, NCCL_REVOKE_DEFAULT));
  if (r->rank == 0) pthread_join(thread, NULL);
  OK(settle(r->comm));
  GIVES(sum_and_wait(r, 1), ncclInvalidUsage, "");
  ncclComm_t child;
  OK(ncclCommSplit(r->comm, 0, 0, &child, NULL));
  check_sum(child, r->stream);
  OK(ncclCommDestroy(child));
}

CASE(revoke_then_split) { in_threads(2, revoking); }

static ncclComm_t inherited;

static void after_first_use(void) {
  int value;
  ncclUniqueId id;
  ncclComm_t comm;
  OK(ncclGetVersion(&value));
  GIVES(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, inherited, NULL), ncclInvalidUsage, "forked");
  GIVES(ncclGetUniqueId(&id), ncclInvalidUsage, "forked");
  GIVES(ncclCommInitAll(&comm, 1, NULL), ncclInvalidUsage, "forked");
  GIVES(ncclCommAbort(inherited), ncclInvalidUsage, "forked");
}

// The parent goes on while its children come and go, as with a data loader's workers.
static void forking(rank* r) {
  inherited = r->comm;
  for (int i = 0; i < 3; i++) {
    in_child(after_first_use);
    check_sum(r->comm, r->stream);
  }
}

CASE(use_after_a_fork_in_forked_processes) {
  int version;
  OK(ncclGetVersion(&version));  // these two do not count as use
  CHECK(*ncclGetErrorString(ncclSystemError));
  in_processes(2, forking, -1);
}
