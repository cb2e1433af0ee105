// The calls of PyTorch 2.16's backend "nccl", in its order and with its arguments. It was built with NCCL 2.32.3.
//
// A group makes every call under one lock, which its watchdog and its children share. So a call that waits for a late
// rank keeps the watchdog from ending the wait.
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "harness.h"

enum { PART = 1000, SEGMENT = 1 << 20, SEGMENTS = 8 };

typedef struct {
  ncclComm_t comm;
  cudaStream_t stream;
  int rank, size;
  pthread_t watchdog;
  atomic_bool watching;
  int* segments[SEGMENTS];  // of a private pool, which every communicator registers
  void* handles[SEGMENTS];
} group;

static ncclConfig_t config_of(bool blocking) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.version = NCCL_VERSION(2, 32, 3);
  config.commName = "default_pg";
  if (!blocking) config.blocking = 0;
  return config;
}

// PyTorch polls after any call that is in progress, so an abort or a destroy never may be.
#define DONE(g, call) OK(complete((g)->comm, call))
static ncclResult_t complete(ncclComm_t comm, ncclResult_t result) {
  return result == ncclInProgress ? settle(comm) : result;
}

// It reads the child's variable only once the parent is at rest.
static void await_child(group* parent, ncclResult_t result, ncclComm_t* child) {
  DONE(parent, result);
  CHECK(*child);
  OK(settle(*child));
}

static void* watch(void* argument) {
  group* g = argument;
  for (ncclResult_t state; g->watching; pause_briefly()) OK(ncclCommGetAsyncError(g->comm, &state));
  return NULL;
}

static void start(group* g, ncclComm_t comm) {
  g->comm = comm;
  g->stream = new_stream(comm);
  OK(ncclCommUserRank(comm, &g->rank));
  OK(ncclCommCount(comm, &g->size));
  g->watching = true;
  CHECK(pthread_create(&g->watchdog, NULL, watch, g) == 0);
  for (int i = 0; i < SEGMENTS; i++) {
    if (!g->segments[i]) g->segments[i] = new_ints(SEGMENT, g->rank);
    OK(ncclCommRegister(comm, g->segments[i], SEGMENT * sizeof(int), &g->handles[i]));
  }
}

// This comes before every revoke, abort and destroy.
static void detach(group* g) {
  g->watching = false;
  pthread_join(g->watchdog, NULL);
  for (int i = 0; i < SEGMENTS; i++) OK(ncclCommDeregister(g->comm, g->handles[i]));
}

// There is no ncclCommFinalize.
static void shut_down(group* g) {
  synchronize(g->stream);
  detach(g);
  OK(ncclCommDestroy(g->comm));
}

static void init(rank* r, group* g, int size, bool blocking) {
  ncclComm_t comm = NULL;
  if (r->rank == 0) OK(ncclGetUniqueId(&r->world->id));
  barrier(r);
  if (r->rank < size) {
    ncclConfig_t config = config_of(blocking);
    ncclResult_t result = ncclCommInitRankConfig(&comm, size, r->world->id, r->rank, &config);
    CHECK(comm);
    OK(complete(comm, result));
    start(g, comm);
  }
  barrier(r);
}

static void expect_ints(group* g, const int* values, int count, int first, int step) {
  synchronize(g->stream);
  for (int i = 0; i < count; i++) CHECK(values[i] == first + i * step);
}

static int rank_sum(const group* g) { return g->size * (g->size - 1) / 2; }

// A list of outputs is a group of broadcasts, in which every rank names its own input. Sizes may differ, down to none.
static void all_gather_to_list(group* g) {
  int *input = g->rank ? new_ints(g->rank * PART, g->rank) : NULL, *outputs[MAX_RANKS] = {NULL};
  for (int i = 1; i < g->size; i++) outputs[i] = new_ints(i * PART, -1);
  OK(ncclGroupStart());
  for (int i = 0; i < g->size; i++) OK(ncclBroadcast(input, outputs[i], i * PART, ncclInt, i, g->comm, g->stream));
  DONE(g, ncclGroupEnd());
  for (int i = 1; i < g->size; i++) expect_ints(g, outputs[i], i * PART, i, 1);
}

// A list of inputs is a group of reduces. Each has an operation of its own, which is gone before the group ends.
static void reduce_scatter_from_list(group* g) {
  float *inputs = (float*)new_ints(g->size * PART, 0), *output = (float*)new_ints(PART, 0);
  for (int i = 0; i < g->size * PART; i++) inputs[i] = i + g->rank;
  OK(ncclGroupStart());
  for (int i = 0; i < g->size; i++) {
    ncclRedOp_t op;
    OK(ncclRedOpCreatePreMulSum(&op, &(float){0.5f}, ncclFloat, ncclScalarHostImmediate, g->comm));
    OK(ncclReduce(inputs + i * PART, i == g->rank ? output : NULL, PART, ncclFloat, op, i, g->comm, g->stream));
    OK(ncclRedOpDestroy(op, g->comm));
  }
  DONE(g, ncclGroupEnd());
  synchronize(g->stream);
  for (int i = 0; i < PART; i++) CHECK(output[i] == 0.5f * (g->size * (g->rank * PART + i) + rank_sum(g)));
}

// Each rank sends i elements to rank i, itself and rank 0 included.
static void all_to_all_unevenly(group* g) {
  int *input = new_ints(MAX_RANKS, 10 * g->rank), *output = new_ints(MAX_RANKS * MAX_RANKS, -1);
  OK(ncclGroupStart());
  for (int i = 0; i < g->size; i++) {
    OK(ncclSend(input, i, ncclInt, i, g->comm, g->stream));
    OK(ncclRecv(g->rank ? output + i * g->rank : NULL, g->rank, ncclInt, i, g->comm, g->stream));
  }
  DONE(g, ncclGroupEnd());
  for (int i = 0; i < g->size; i++) expect_ints(g, output + i * g->rank, g->rank, 10 * i, 1);
}

// Only the root opens a group, and it copies its own part itself.
static void scatter_from_list(group* g) {
  int* values = new_ints(g->size * PART, g->rank ? -1 : 0);
  if (g->rank) {
    DONE(g, ncclRecv(values, PART, ncclInt, 0, g->comm, g->stream));
  } else {
    OK(ncclGroupStart());
    for (int i = 1; i < g->size; i++) OK(ncclSend(values + i * PART, PART, ncclInt, i, g->comm, g->stream));
    DONE(g, ncclGroupEnd());
  }
  expect_ints(g, values, PART, g->rank * PART, 1);
}

static void single_tensors(group* g) {
  int *own = new_ints(PART, g->rank * PART), *all = new_ints(g->size * PART, -1), *more = new_ints(g->size * PART, -1);
  DONE(g, ncclGather(own, g->rank ? NULL : all, PART, ncclInt, 0, g->comm, g->stream));
  DONE(g, ncclBcast(all, g->size * PART, ncclInt, 0, g->comm, g->stream));
  expect_ints(g, all, g->size * PART, 0, 1);
  DONE(g, ncclAlltoAll(all, more, PART, ncclInt, g->comm, g->stream));
  for (int i = 0; i < g->size; i++) expect_ints(g, more + i * PART, PART, g->rank * PART, 1);
  DONE(g, ncclReduceScatter(all, own, PART, ncclInt, ncclSum, g->comm, g->stream));
  DONE(g, ncclAllGather(own, more, PART, ncclInt, g->comm, g->stream));
  expect_ints(g, more, g->size * PART, 0, g->size);
  DONE(g, ncclAllReduce(g->segments[0], g->segments[0], PART, ncclInt, ncclSum, g->comm, g->stream));
  expect_ints(g, g->segments[0], PART, rank_sum(g), g->size);
}

static void estimate_time(group* g) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  info.version = NCCL_VERSION(2, 32, 3);
  OK(ncclGroupStart());
  DONE(g, ncclAllReduce(g->segments[1], g->segments[1], SEGMENT, ncclInt, ncclSum, g->comm, g->stream));
  OK(ncclGroupSimulateEnd(&info));
  CHECK(info.estimatedTime > 0);
  expect_ints(g, g->segments[1], PART, g->rank, 1);
}

// The color is the lowest member, and the key the place in the list. Here that is ranks 2 and 1.
static void split_off(group* g) {
  ncclConfig_t config = config_of(true);  // also where the parent does not block
  ncclComm_t comm = NULL;
  if (g->rank == 0) {
    DONE(g, ncclCommSplit(g->comm, NCCL_SPLIT_NOCOLOR, g->rank, &comm, &config));
    return;
  }
  group child = {0};
  await_child(g, ncclCommSplit(g->comm, 1, 2 - g->rank, &comm, &config), &comm);
  start(&child, comm);
  CHECK(child.rank == 2 - g->rank && child.size == 2);
  check_sum(child.comm, child.stream);
  shut_down(&child);
}

static void live(rank* r, bool blocking) {
  group g = {0};
  init(r, &g, r->size, blocking);
  all_gather_to_list(&g);
  reduce_scatter_from_list(&g);
  all_to_all_unevenly(&g);
  scatter_from_list(&g);
  single_tensors(&g);
  estimate_time(&g);
  split_off(&g);
  shut_down(&g);
}

static void living(rank* r) {
  live(r, true);
  live(r, false);
}

CASE(pytorch_from_init_to_destroy) {
  setenv("NCCL_ALGO", "^NVLS", 1);  // as in deterministic mode
  in_threads(3, living);
}

// Its windows put within a group, and a put and a signal each count one.
static void using_a_window(rank* r) {
  int version;
  OK(ncclGetVersion(&version));
  CHECK(version >= NCCL_VERSION(2, 31, 0));  // windows need 2.29, and a call's own config 2.31
  for (int blocking = 0; blocking <= 1; blocking++) {
    group g = {0};
    ncclWindow_t window;
    init(r, &g, r->size, blocking);
    int *segment = g.segments[0], next = (g.rank + 1) % g.size, previous = (g.rank + g.size - 1) % g.size;
    DONE(&g, ncclCommWindowRegister(g.comm, segment, SEGMENT * sizeof(int), &window, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclGroupStart());
    OK(ncclPutSignal(segment, PART, ncclInt, next, window, PART * sizeof(int), 0, 0, 0, g.comm, g.stream));
    DONE(&g, ncclGroupEnd());
    OK(ncclGroupStart());
    OK(ncclSignal(next, 0, 0, 0, g.comm, g.stream));
    DONE(&g, ncclGroupEnd());
    for (int i = 0; i < 2; i++) {
      OK(ncclGroupStart());
      OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = previous}, g.comm, g.stream));
      DONE(&g, ncclGroupEnd());
      expect_ints(&g, segment + PART, PART, previous, 1);
    }

    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.version = NCCL_VERSION(2, 32, 3);
    config.maxCTAs = 4, config.CTAPolicy = NCCL_CTA_POLICY_ZERO, config.userProfilerTag = 7;
    int* gathered = segment + 2 * PART;
    DONE(&g, ncclAllGatherConfig(segment, gathered, PART, ncclInt, g.comm, g.stream, &config));
    for (int i = 0; i < g.size; i++) expect_ints(&g, gathered + i * PART, PART, i, 1);
    barrier(r);
    OK(ncclCommWindowDeregister(g.comm, window));
    shut_down(&g);
  }
}

CASE(pytorch_uses_a_window_and_a_config) { in_threads(3, using_a_window); }

// Rank 1 is alive and makes no call, so only rank 0's abort can end its kernels.
static void timing_out(rank* r) {
  group g = {0};
  ncclWindow_t window;
  init(r, &g, r->size, true);
  int* symmetric = new_ints(SEGMENT, 0);
  OK(ncclCommWindowRegister(g.comm, symmetric, SEGMENT * sizeof(int), &window, NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclAllReduce(symmetric, symmetric, SEGMENT, ncclInt, ncclSum, g.comm, g.stream));
  expect_ints(&g, symmetric, PART, 0, g.size);
  barrier(r);
  if (r->rank == 0 && emulated()) {  // on the host the calls themselves would wait
    OK(ncclAllReduce(symmetric, symmetric, SEGMENT, ncclInt, ncclSum, g.comm, g.stream));
    for (int i = 0; i < SEGMENTS; i++) {
      OK(ncclAllReduce(g.segments[i], g.segments[i], SEGMENT, ncclInt, ncclSum, g.comm, g.stream));
    }
  }
  if (r->rank == 1) barrier(r);
  OK(ncclCommWindowDeregister(g.comm, window));
  detach(&g);
  if (r->rank == 1 && emulated()) GIVES(await_failure(g.comm), ncclRemoteError, "Abort");
  OK(ncclCommAbort(g.comm));
  synchronize(g.stream);
  if (r->rank == 0) barrier(r);
}

CASE(pytorch_deregisters_before_it_aborts) {
  unsetenv("SHOAL_TIMEOUT");
  alarm(100);
  in_threads(2, timing_out);
}

static void shrinking(rank* r) {
  for (int flags = NCCL_SHRINK_DEFAULT; flags <= NCCL_SHRINK_ABORT; flags++) {
    group g = {0}, child = {0};
    init(r, &g, r->size, true);
    if (r->rank != 1) {
      ncclConfig_t config = config_of(true);
      ncclComm_t comm = NULL;
      await_child(&g, ncclCommShrink(g.comm, (int[]){1}, 1, &comm, &config, flags), &comm);
      start(&child, comm);
      CHECK(child.rank == r->rank / 2 && child.size == 2);
      void* handle;  // the allocator serves the parent until that is destroyed, and a refusal fails the allocation
      OK(ncclCommRegister(g.comm, child.segments[0], SEGMENT * sizeof(int), &handle));
      OK(ncclCommDeregister(g.comm, handle));
    }
    shut_down(&g);
    if (r->rank == 1) continue;
    check_sum(child.comm, child.stream);
    shut_down(&child);
  }
}

CASE(pytorch_shrinks) { in_threads(3, shrinking); }

static void replace_comm(group* g, ncclResult_t result, ncclComm_t* child) {
  await_child(g, result, child);
  OK(ncclCommAbort(g->comm));
  g->comm = *child;
}

// Rank 0 makes the ID, but passes it only to the newcomer, which is the last rank.
static void grow_by_one(rank* r, group* g, int size) {
  ncclConfig_t config = config_of(false);
  ncclComm_t comm = NULL;
  if (r->rank == 0) OK(ncclCommGetUniqueId(g->comm, &r->world->id));
  barrier(r);
  if (g->comm) {
    replace_comm(g, ncclCommGrow(g->comm, size, NULL, -1, &comm, &config), &comm);
  } else {
    ncclResult_t result = ncclCommGrow(NULL, size, &r->world->id, size - 1, &comm, &config);
    CHECK(comm);
    OK(complete(comm, result));
  }
  start(g, comm);
  check_sum(g->comm, g->stream);
}

// As with TORCH_NCCL2_RECONFIGURE_SHRINK_GROW=1: a revoked group of two takes in a third, then swaps rank 1 for a new
// one.
static void reconfiguring(rank* r) {
  group g = {0};
  init(r, &g, 2, false);
  if (g.comm) {
    if (r->rank == 0 && emulated()) DONE(&g, ncclRecv(g.segments[0], PART, ncclInt, 1, g.comm, g.stream));
    detach(&g);
    DONE(&g, ncclCommRevoke(g.comm, NCCL_REVOKE_DEFAULT));
    synchronize(g.stream);
    OK(settle(g.comm));
  }
  grow_by_one(r, &g, 3);
  CHECK(g.rank == r->rank);

  detach(&g);
  if (r->rank == 1) {
    OK(ncclCommAbort(g.comm));
    g.comm = NULL;
  } else {
    ncclConfig_t config = config_of(false);
    ncclComm_t comm = NULL;
    replace_comm(&g, ncclCommShrink(g.comm, (int[]){1}, 1, &comm, &config, NCCL_SHRINK_ABORT), &comm);
  }
  grow_by_one(r, &g, 3);
  CHECK(g.rank == (r->rank ? 3 - r->rank : 0));
  shut_down(&g);
}

CASE(pytorch_shrinks_and_grows) { in_threads(3, reconfiguring); }

// By default the survivors revoke, abort, and make a new communicator.
static void surviving(rank* r) {
  group g = {0};
  init(r, &g, r->size, false);
  if (r->rank == 0) OK(ncclGetUniqueId(&r->world->id));
  barrier(r);
  if (r->rank == 2) raise(SIGKILL);
  GIVES(await_failure(g.comm), ncclRemoteError, "rank 2");
  detach(&g);
  DONE(&g, ncclCommRevoke(g.comm, NCCL_REVOKE_DEFAULT));
  OK(ncclCommAbort(g.comm));
  ncclConfig_t config = config_of(false);
  ncclComm_t comm = NULL;
  GIVES(ncclCommInitRankConfig(&comm, 2, r->world->id, r->rank, &config), ncclInProgress, "");
  OK(settle(comm));
  start(&g, comm);
  check_sum(g.comm, g.stream);
  shut_down(&g);
}

CASE(pytorch_outlives_a_rank_in_forked_processes) { in_processes(3, surviving, 2); }
