// Errors name a rank by its number in the parent, and a communicator by its commName.
#include "harness.h"

static void leaving_a_named_child(rank* r) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.commName = "eval";
  ncclComm_t child;
  OK(ncclCommSplit(r->comm, r->rank == 0 ? NCCL_SPLIT_NOCOLOR : 0, 0, &child, &config));
  if (r->rank == 2) OK(ncclCommDestroy(child));
  if (r->rank == 1) {
    int* value = new_ints(1, 0);
    ncclAllReduce(value, value, 1, ncclInt, ncclSum, child, r->stream);  // on a GPU the error comes later
    GIVES(await_failure(child), ncclRemoteError, "rank 2 (group \"eval\", member 1, ");
    OK(ncclCommAbort(child));
  }
  barrier(r);
}

CASE(errors_name_the_parents_rank_and_the_comm_name) { in_threads(3, leaving_a_named_child); }
