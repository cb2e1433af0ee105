// Making communicators, and ending them in good order.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness.h"

static void check_place(ncclComm_t comm, int own, int size) {
  int answer;
  OK(ncclCommUserRank(comm, &answer));
  CHECK(answer == own);
  OK(ncclCommCount(comm, &answer));
  CHECK(answer == size);
}

static ncclConfig_t nonblocking(void) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

// A world of one does not look at its ID: PyTorch leaves it unset.
static ncclResult_t try_config(ncclConfig_t* config) {
  ncclComm_t comm;
  ncclResult_t result = ncclCommInitRankConfig(&comm, 1, (ncclUniqueId){{1}}, 0, config);
  if (result != ncclSuccess && result != ncclInProgress) {
    CHECK(!comm);
    return result;
  }
  OK(settle(comm));
  check_sum(comm, NULL);
  OK(ncclCommDestroy(comm));
  return result;
}

// Each ends where memory does, so reading past it would crash.
CASE(configs_of_every_size) {
  static const struct {
    unsigned version, size;
  } layouts[] = {{21403, 24}, {21701, 40}, {21803, 48},  {22602, 48},  {22707, 72}, {22809, 80},
                 {22902, 88}, {23007, 96}, {23102, 112}, {23203, 120}, {29900, 400}};
  long page = sysconf(_SC_PAGESIZE);
  char* memory = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(memory != MAP_FAILED && mprotect(memory + page, page, PROT_NONE) == 0);
  for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++) {
    ncclConfig_t config = nonblocking();
    config.size = layouts[i].size;
    config.version = layouts[i].version;
    if (config.version < 22600) config.trafficClass = 123456;  // it was padding
    void* placed = memory + page - config.size;
    memcpy(placed, &config, config.size < sizeof config ? config.size : sizeof config);
    GIVES(try_config(placed), ncclInProgress, "");
  }
}

#define TRY_FIELDS(result, text, ...)         \
  do {                                        \
    ncclConfig_t c = NCCL_CONFIG_INITIALIZER; \
    __VA_ARGS__;                              \
    GIVES(try_config(&c), result, text);      \
  } while (0)

CASE(config_values) {
  TRY_FIELDS(ncclSuccess, "", c.netName = "Socket", c.commName = "data", c.maxCTAs = 4, c.trafficClass = 3);
  TRY_FIELDS(ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER", c.magic = 0);
  TRY_FIELDS(ncclInvalidArgument, "blocking is 2", c.blocking = 2);
  TRY_FIELDS(ncclInvalidArgument, "numRmaSig is 33; set 0 to 32", c.numRmaCtx = 16, c.numRmaSig = 33);
  TRY_FIELDS(ncclSuccess, "", c.numRmaCtx = 0, c.CTAPolicy = NCCL_CTA_POLICY_ZERO | NCCL_CTA_POLICY_EFFICIENCY);
  TRY_FIELDS(ncclInvalidArgument, "maxCTAs is 0", c.maxCTAs = 0);
  TRY_FIELDS(ncclInvalidArgument, "minCTAs is 8", c.minCTAs = 8, c.maxCTAs = 4);
  TRY_FIELDS(ncclSuccess, "", c.netName = "AWS Libfabric", c.trafficClass = 362);
  setenv("NCCL_COMM_BLOCKING", "0x1 please", 1);
  TRY_FIELDS(ncclSuccess, "", c.blocking = 0);
  setenv("NCCL_COMM_BLOCKING", "2", 1);
  TRY_FIELDS(ncclInProgress, "", c.blocking = 0);
  setenv("NCCL_IB_GID_INDEX", "3,6", 1);
  setenv("NCCL_ALGO", "dove", 1);  // NCCL does not read it for one rank
  GIVES(try_config(NULL), ncclSuccess, "");
  setenv("SHOAL_ALGO", "pigeon", 1);
  GIVES(try_config(NULL), ncclInvalidUsage, "SHOAL_ALGO");
}

CASE(nonblocking_life) {
  ncclConfig_t config = nonblocking();
  ncclUniqueId id;
  ncclComm_t comms[2], children[2], blocking;
  ncclResult_t state;
  int value = 1;
  OK(ncclGetUniqueId(&id));
  GIVES(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config), ncclInProgress, "");
  OK(ncclCommGetAsyncError(comms[0], &state));
  CHECK(state == ncclInProgress);
  GIVES(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comms[0], NULL), ncclInvalidArgument, "not ready");
  GIVES(ncclCommDestroy(comms[0]), ncclInvalidArgument, "not ready");
  OK(ncclGroupStart());
  OK(ncclCommInitRankConfig(&comms[1], 2, id, 1, &config));
  GIVES(ncclGroupEnd(), ncclInProgress, "");
  for (int i = 0; i < 2; i++) OK(settle(comms[i]));

  for (int i = 0; i < 2; i++) GIVES(ncclCommSplit(comms[i], 0, -i, &children[i], NULL), ncclInProgress, "");
  for (int i = 0; i < 2; i++) check_place(children[i], 1 - i, 2);
  for (int i = 0; i < 2; i++) OK(settle(comms[i]));

  OK(ncclCommInitAll(&blocking, 1, NULL));
  OK(ncclGroupStart());
  OK(ncclBcast(&value, 1, ncclInt, 0, comms[0], NULL));
  GIVES(ncclBcast(&value, 1, ncclInt, 0, blocking, NULL), ncclInvalidArgument, "non-blocking");
  GIVES(ncclGroupEnd(), ncclInvalidArgument, "non-blocking");

  for (int i = 0; i < 2; i++) {
    GIVES(ncclCommFinalize(children[i]), ncclInProgress, "");
    OK(settle(children[i]));
    OK(ncclCommDestroy(children[i]));
    GIVES(ncclCommFinalize(comms[i]), ncclInProgress, "");
    OK(ncclCommDestroy(comms[i]));
  }
}

CASE(scalable_start) {
  char unaligned[1 + 2 * sizeof(ncclUniqueId)];
  ncclUniqueId* ids = (ncclUniqueId*)(unaligned + 1);
  ncclComm_t comms[3];
  for (int i = 0; i < 2; i++) OK(ncclGetUniqueId(&ids[i]));
  GIVES(ncclCommInitRankScalable(comms, 3, 0, 0, ids, NULL), ncclInvalidArgument, "0 IDs");
  OK(ncclGroupStart());
  for (int i = 0; i < 3; i++) OK(ncclCommInitRankScalable(&comms[i], 3, i, 2, ids, NULL));
  OK(ncclGroupEnd());
  for (int i = 0; i < 3; i++) check_place(comms[i], i, 3);
}

// An ID serves once, so only one that has admitted ranks is refused afterwards. Any other would wait for rank 1.
CASE(every_scalable_id_is_used) {
  enum { RANKS = 4, IDS = 3 };
  ncclUniqueId ids[IDS];
  ncclComm_t comms[RANKS], again;
  for (int i = 0; i < IDS; i++) OK(ncclGetUniqueId(&ids[i]));
  OK(ncclGroupStart());
  for (int i = 0; i < RANKS; i++) OK(ncclCommInitRankScalable(&comms[i], RANKS, i, IDS, ids, NULL));
  OK(ncclGroupEnd());
  for (int i = 0; i < RANKS; i++) check_place(comms[i], i, RANKS);
  for (int i = 0; i < IDS; i++) GIVES(ncclCommInitRank(&again, 2, ids[i], 0), ncclSystemError, "an ID serves once");

  OK(ncclGetUniqueId(&ids[0]));
  ids[1] = (ncclUniqueId){0};
  GIVES(ncclCommInitRankScalable(&again, 2, 0, 2, ids, NULL), ncclSystemError, "ID 1 of 2: this is not an ID");
}

static void splitting(rank* r) {
  ncclComm_t child;
  const int colors[] = {5, 5, NCCL_SPLIT_NOCOLOR, 5}, keys[] = {1, 1, 0, 0}, places[] = {1, 2, -1, 0};
  OK(ncclCommSplit(r->comm, colors[r->rank], keys[r->rank], &child, NULL));
  check_sum(r->comm, r->stream);
  OK(ncclCommDestroy(r->comm));
  r->comm = child;
  CHECK(!child == (r->rank == 2));
  if (!child) return;
  check_place(child, places[r->rank], 3);
  check_sum(child, r->stream);
}

CASE(split) { in_threads(4, splitting); }

static void resizing(rank* r) {
  ncclComm_t smaller = NULL, larger;
  if (r->rank != 1) {
    OK(ncclCommShrink(r->comm, (int[]){1}, 1, &smaller, NULL, NCCL_SHRINK_DEFAULT));
    check_place(smaller, r->rank / 2, 2);
    check_sum(smaller, r->stream);
  }
  check_sum(r->comm, r->stream);
  if (r->rank == 2) OK(ncclCommGetUniqueId(smaller, &r->world->id));
  barrier(r);
  OK(ncclCommGrow(smaller, 3, r->rank ? &r->world->id : NULL, smaller ? -1 : 2, &larger, NULL));
  check_place(larger, smaller ? r->rank / 2 : 2, 3);
  check_sum(larger, r->stream);
  if (smaller) GIVES(ncclCommGrow(smaller, 3, NULL, -1, &(ncclComm_t){NULL}, NULL), ncclInvalidUsage, "no member has");
  OK(ncclCommDestroy(smaller));
  OK(ncclCommDestroy(larger));
}

CASE(shrink_and_grow) { in_threads(3, resizing); }

static void finalizing(rank* r) {
  int* value = new_ints(1, 1);
  OK(ncclAllReduce(value, value, 1, ncclInt, ncclSum, r->comm, r->stream));
  if (r->rank == 1) barrier(r);  // so rank 0 finalizes alone
  OK(ncclCommFinalize(r->comm));
  if (r->rank == 0) barrier(r);
  CHECK(*value == 2);
  OK(settle(r->comm));
  check_place(r->comm, r->rank, 2);
  GIVES(ncclCommFinalize(r->comm), ncclInvalidArgument, "finalized");
  GIVES(ncclBcast(value, 1, ncclInt, 0, r->comm, r->stream), ncclInvalidArgument, "finalized");
}

CASE(finalize) { in_threads(2, finalizing); }

static uint64_t statistic(rank* r, ncclCommMemStat_t stat) {
  uint64_t value;
  OK(ncclCommMemStats(r->comm, stat, &value));
  return value;
}

static void suspending(rank* r) {
  int* large = new_ints(1 << 20, 0);  // which needs the queues
  OK(ncclAllReduce(large, large, 1 << 20, ncclInt, ncclMax, r->comm, r->stream));
  CHECK((statistic(r, ncclStatGpuMemSuspend) > 0) == emulated());
  CHECK(statistic(r, ncclStatGpuMemTotal) == statistic(r, ncclStatGpuMemPersist) + statistic(r, ncclStatGpuMemSuspend));
  OK(ncclCommSuspend(r->comm, NCCL_SUSPEND_MEM));
  CHECK(statistic(r, ncclStatGpuMemSuspended) == 1);
  GIVES(ncclBcast(NULL, 0, ncclInt, 0, r->comm, r->stream), ncclInvalidUsage, "ncclCommResume");
  barrier(r);
  OK(ncclCommResume(r->comm));
  CHECK(statistic(r, ncclStatGpuMemSuspended) == 0);
  check_sum(r->comm, r->stream);
}

CASE(suspend_and_resume) { in_threads(2, suspending); }

CASE(one_thread_suspends_all_ranks) {
  ncclComm_t comms[2];
  OK(ncclCommInitAll(comms, 2, (int[]){0, 0}));
  for (int suspend = 1; suspend >= 0; suspend--) {
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) OK(suspend ? ncclCommSuspend(comms[i], NCCL_SUSPEND_MEM) : ncclCommResume(comms[i]));
    OK(ncclGroupEnd());
    CHECK(statistic(&(rank){.comm = comms[1]}, ncclStatGpuMemSuspended) == suspend);
  }
  for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]));
}
