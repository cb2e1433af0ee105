// A rank that is late is named, and fails nothing.
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness.h"

static void await_warning(const char* text) {
  while (!strstr(ncclGetLastError(NULL), text)) pause_briefly();
}

// Rank 1 comes only when it has read its own name, which ranks of one process can.
static void named_while_late(rank* r) {
  if (r->rank == 1) await_warning("has not made the call");
  CHECK(r->rank == 0 || strncmp(ncclGetLastError(NULL), "rank 1 (", 8) == 0);
  check_sum(r->comm, r->stream);

  ncclComm_t child;
  if (r->rank == 1) await_warning("in Split, and goes on waiting");
  OK(ncclCommSplit(r->comm, 0, 0, &child, NULL));
  OK(ncclCommDestroy(child));
}

CASE(a_late_rank_is_the_last_error_and_no_failure) {
  setenv("SHOAL_WARN_AFTER", "500ms", 1);
  in_threads(2, named_while_late);
}

CASE(a_rank_that_is_late_to_join_is_named) {
  setenv("SHOAL_WARN_AFTER", "300ms", 1);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclUniqueId id;
  ncclComm_t comms[2];
  OK(ncclGetUniqueId(&id));
  GIVES(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config), ncclInProgress, "");
  await_warning("rank 1 has not joined");
  GIVES(ncclCommInitRankConfig(&comms[1], 2, id, 1, &config), ncclInProgress, "");
  for (int i = 0; i < 2; i++) OK(settle(comms[i]));
  for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]));
}

static void* abort_after_warning(void* comm) {
  await_warning("has not made the call");
  OK(ncclCommAbort(comm));
  return NULL;
}

// As when PyTorch's watchdog reaches the program's own limit.
static void given_up(rank* r) {
  if (r->rank == 0) {
    pthread_t watchdog;
    int* value = new_ints(1, 0);
    CHECK(pthread_create(&watchdog, NULL, abort_after_warning, r->comm) == 0);
    ncclAllReduce(value, value, 1, ncclInt, ncclSum, r->comm, r->stream);
    pthread_join(watchdog, NULL);
    r->comm = NULL;
  } else {
    GIVES(await_failure(r->comm), ncclRemoteError, "called Abort after this warning: rank 1 (");
  }
}

CASE(an_abort_passes_on_who_was_late_in_forked_processes) {
  setenv("SHOAL_WARN_AFTER", "500ms", 1);
  in_processes(2, given_up, -1);
}
