// Groups, and one thread that drives several ranks.
#include "harness.h"

static void sum_in_one_group(ncclComm_t* comms, int size) {
  int* values[MAX_RANKS];
  cudaStream_t streams[MAX_RANKS];
  OK(ncclGroupStart());
  for (int i = 0; i < size; i++) {
    values[i] = new_ints(1, i + 1);
    streams[i] = new_stream(comms[i]);
    OK(ncclGroupStart());
    OK(ncclAllReduce(values[i], values[i], 1, ncclInt, ncclSum, comms[i], streams[i]));
    OK(ncclGroupEnd());
  }
  CHECK(*values[0] == 1);
  OK(ncclGroupEnd());
  for (int i = 0; i < size; i++) {
    synchronize(streams[i]);
    CHECK(*values[i] == size * (size + 1) / 2);
  }
}

CASE(init_all) {
  ncclComm_t comms[3];
  const int devices[] = {1, 0, 1};
  OK(ncclCommInitAll(comms, 3, devices));
  for (int i = 0, answer; i < 3; i++) {
    OK(ncclCommUserRank(comms[i], &answer));
    CHECK(answer == i);
    OK(ncclCommCuDevice(comms[i], &answer));
    CHECK(answer == devices[i]);
  }
  sum_in_one_group(comms, 3);
  for (int i = 0; i < 3; i++) OK(ncclCommDestroy(comms[i]));
}

CASE(a_whole_life_in_groups) {
  ncclUniqueId id;
  ncclComm_t comms[3], children[3];
  ncclWindow_t windows[3];
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  for (int i = 0; i < 3; i++) OK(ncclCommInitRank(&comms[i], 3, id, i));
  OK(ncclGroupEnd());
  OK(ncclGroupStart());
  for (int i = 0; i < 3; i++) {
    OK(ncclCommWindowRegister(comms[i], new_ints(1024, 0), 4096, &windows[i], NCCL_WIN_DEFAULT));
    OK(ncclCommSplit(comms[i], i < 2 ? 7 : NCCL_SPLIT_NOCOLOR, 0, &children[i], NULL));
  }
  OK(ncclGroupEnd());
  CHECK(!children[2]);
  sum_in_one_group(comms, 3);
  sum_in_one_group(children, 2);
  OK(ncclGroupStart());
  for (int i = 0; i < 3; i++) {
    OK(ncclCommFinalize(comms[i]));
    OK(ncclCommDestroy(comms[i]));
    OK(ncclCommAbort(children[i]));
  }
  OK(ncclGroupEnd());
}

static void one_open_group(rank* r) {
  int* value = new_ints(1, 1);
  if (r->rank == 0) OK(ncclGroupStart());
  barrier(r);
  if (r->rank == 1) GIVES(ncclGroupEnd(), ncclInvalidUsage, "ncclGroupStart");
  OK(ncclAllReduce(value, value, 1, ncclInt, ncclSum, r->comm, r->stream));
  if (r->rank == 0) OK(ncclGroupEnd());
  synchronize(r->stream);
  CHECK(*value == 2);
}

CASE(groups_belong_to_threads) { in_threads(2, one_open_group); }

static void spoiled(rank* r) {
  int* value = new_ints(1, 1);
  if (r->rank == 0) {
    OK(ncclGroupStart());
    OK(ncclAllReduce(value, value, 1, ncclInt, ncclSum, r->comm, r->stream));
    OK(ncclGroupStart());
    GIVES(ncclSend(value, 1, ncclInt, 9, r->comm, r->stream), ncclInvalidArgument, "no rank 9");
    OK(ncclGroupEnd());
    GIVES(ncclCommCount(r->comm, NULL), ncclInvalidArgument, "null");
    GIVES(ncclGroupEnd(), ncclInvalidArgument, "no rank 9");
  }
  check_sum(r->comm, r->stream);
  CHECK(*value == 1);
}

CASE(an_error_drops_its_group) { in_threads(2, spoiled); }

CASE(an_error_drops_a_start) {
  ncclUniqueId id;
  ncclComm_t first, second;
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&first, 2, id, 0));
  GIVES(ncclCommInitRank(&second, 2, id, 2), ncclInvalidArgument, "no rank 2");
  GIVES(ncclGroupEnd(), ncclInvalidArgument, "no rank 2");
  GIVES(settle(first), ncclInvalidArgument, "no rank 2");
  CHECK(!second);
  OK(ncclCommDestroy(first));
}

static void with_itself(rank* r) {
  int* data = new_ints(4, 0);
  GIVES(ncclSend(data, 1, ncclInt, 0, r->comm, r->stream), ncclInvalidUsage, "one group");
  OK(ncclGroupStart());
  OK(ncclSend(data, 1, ncclInt, 0, r->comm, r->stream));
  OK(ncclRecv(data + 2, 2, ncclInt, 0, r->comm, r->stream));
  GIVES(ncclGroupEnd(), ncclInvalidUsage, "4 bytes to itself");
  OK(ncclGroupStart());
  OK(ncclSend(data, 1, ncclInt, 0, r->comm, r->stream));
  OK(ncclSend(data + 1, 1, ncclInt, 0, r->comm, r->stream));
  OK(ncclRecv(data, 1, ncclInt, 0, r->comm, r->stream));
  OK(ncclRecv(data + 3, 1, ncclInt, 0, r->comm, r->stream));
  OK(ncclGroupEnd());
  synchronize(r->stream);
  CHECK(data[0] == 0 && data[2] == 2 && data[3] == 1);
}

CASE(transfers_to_self) { in_threads(1, with_itself); }

static void many(rank* r) {
  enum { COUNT = 70 };
  int *src = new_ints(COUNT, 1000 * r->rank), *dst = new_ints(COUNT, -1), peer = 1 - r->rank;
  OK(ncclGroupStart());
  for (int i = 0; i < COUNT; i++) OK(ncclRecv(dst + i, 1, ncclInt, peer, r->comm, r->stream));
  for (int i = 0; i < COUNT; i++) OK(ncclSend(src + i, 1, ncclInt, peer, r->comm, r->stream));
  OK(ncclGroupEnd());
  synchronize(r->stream);
  for (int i = 0; i < COUNT; i++) CHECK(dst[i] == 1000 * peer + i);
}

CASE(transfers_keep_their_order) { in_threads(2, many); }

static float estimate(rank* r, int* data, size_t count) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  OK(ncclAllReduce(data, data, count, ncclInt, ncclSum, r->comm, r->stream));
  OK(ncclGroupSimulateEnd(&info));
  return info.estimatedTime;
}

static void simulating(rank* r) {
  int* data = new_ints(1 << 20, 1);
  float small = estimate(r, data, 1);
  CHECK(small > 0 && small < estimate(r, data, 1 << 20));
  OK(ncclGroupStart());
  GIVES(ncclGroupSimulateEnd(&(ncclSimInfo_t){0}), ncclInvalidArgument, "NCCL_SIM_INFO_INITIALIZER");
  check_sum(r->comm, r->stream);
  CHECK(data[0] == 1);
}

CASE(simulation) { in_threads(2, simulating); }
