// Results of collectives and transfers. A rank's input holds 100 * rank + i at i.
#include <string.h>

#include "harness.h"

enum { PART = 1001, ROOT = 1 };

static int summed(rank* r, int i) { return r->size * i + 100 * r->size * (r->size - 1) / 2; }

#define EXPECT_EACH(values, count, expected)                            \
  do {                                                                  \
    synchronize(r->stream);                                             \
    for (int i = 0; i < (count); i++) CHECK((values)[i] == (expected)); \
  } while (0)

static void out_of_place(rank* r) {
  int all = PART * r->size, *src = new_ints(all, 100 * r->rank), *dst = new_ints(all, -1);
  bool root = r->rank == ROOT;
  OK(ncclAllReduce(src, dst, all, ncclInt, ncclSum, r->comm, r->stream));
  EXPECT_EACH(dst, all, summed(r, i));
  OK(ncclReduce(src, root ? dst : NULL, all, ncclInt, ncclMax, ROOT, r->comm, r->stream));
  EXPECT_EACH(dst, all, root ? 100 * (r->size - 1) + i : summed(r, i));
  OK(ncclBroadcast(root ? src : NULL, dst, all, ncclInt, ROOT, r->comm, r->stream));
  EXPECT_EACH(dst, all, 100 * ROOT + i);
  OK(ncclAllGather(src, dst, PART, ncclInt, r->comm, r->stream));
  EXPECT_EACH(dst, all, 100 * (i / PART) + i % PART);
  OK(ncclReduceScatter(src, dst, PART, ncclInt, ncclSum, r->comm, r->stream));
  EXPECT_EACH(dst, PART, summed(r, r->rank * PART + i));
  OK(ncclAlltoAll(src, dst, PART, ncclInt, r->comm, r->stream));
  EXPECT_EACH(dst, all, 100 * (i / PART) + r->rank * PART + i % PART);
  OK(ncclGather(src, root ? dst : NULL, PART, ncclInt, ROOT, r->comm, r->stream));
  EXPECT_EACH(dst, root ? all : 0, 100 * (i / PART) + i % PART);
  OK(ncclScatter(root ? src : NULL, dst, PART, ncclInt, ROOT, r->comm, r->stream));
  EXPECT_EACH(dst, PART, 100 * ROOT + r->rank * PART + i);
  OK(ncclAllReduceWithBias(src, dst, all, ncclInt, ncclSum, r->comm, r->stream, new_ints(all, 7 * r->rank)));
  EXPECT_EACH(dst, all, summed(r, i) + 7 * r->rank + i);
  OK(ncclAllReduceWithBias(src, dst, all, ncclInt, ncclSum, r->comm, r->stream, NULL));
  EXPECT_EACH(dst, all, summed(r, i));
  EXPECT_EACH(src, all, 100 * r->rank + i);
}

CASE(collectives) { in_threads(3, out_of_place); }

// The parent has loaded the library, and each child starts it.
CASE(collectives_in_forked_processes) { in_processes(4, out_of_place, -1); }

static void in_place(rank* r) {
  int all = PART * r->size, *data = new_ints(all, 100 * r->rank), *own = data + r->rank * PART;
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.algSelection = "^symk";
  OK(ncclReduceScatterConfig(data, own, PART, ncclInt, ncclSum, r->comm, r->stream, &config));
  OK(ncclAllGatherConfig(own, data, PART, ncclInt, r->comm, r->stream, NULL));
  EXPECT_EACH(data, all, summed(r, i));
  OK(ncclReduceConfig(data, data, all, ncclInt, ncclSum, ROOT, r->comm, r->stream, &config));
  OK(ncclScatterConfig(data, own, PART, ncclInt, ROOT, r->comm, r->stream, &config));
  OK(ncclGatherConfig(own, data, PART, ncclInt, 0, r->comm, r->stream, &config));
  OK(ncclBcast(data, all, ncclInt, 0, r->comm, r->stream));
  EXPECT_EACH(data, all, r->size * summed(r, i));
  OK(ncclAllReduceConfig(data, data, all, ncclInt, ncclAvg, r->comm, r->stream, &config));
  OK(pncclBroadcastConfig(data, data, all, ncclInt, 2, r->comm, r->stream, &config));
  OK(ncclAlltoAllConfig(data, data, PART, ncclInt, r->comm, r->stream, &config));
  EXPECT_EACH(data, all, r->size * summed(r, r->rank * PART + i % PART));
}

CASE(in_place_and_with_configs) { in_threads(3, in_place); }

// Rank 0 gives two and rank 1 three, in each type's own bits.
static void every_type(rank* r) {
  static const struct {
    size_t bytes;
    uint64_t two, three, five, six;
  } types[ncclNumTypes] = {
      {1, 2, 3, 5, 6},
      {1, 2, 3, 5, 6},
      {4, 2, 3, 5, 6},
      {4, 2, 3, 5, 6},
      {8, 2, 3, 5, 6},
      {8, 2, 3, 5, 6},
      {2, 0x4000, 0x4200, 0x4500, 0x4600},
      {4, 0x40000000, 0x40400000, 0x40a00000, 0x40c00000},
      {8, 0x4000ULL << 48, 0x4008ULL << 48, 0x4014ULL << 48, 0x4018ULL << 48},
      {2, 0x4000, 0x4040, 0x40a0, 0x40c0},
      {1, 0x40, 0x44, 0x4a, 0x4c},
      {1, 0x40, 0x42, 0x45, 0x46},
  };
  for (int type = 0; type < ncclNumTypes; type++) {
    uint64_t input = r->rank ? types[type].three : types[type].two;
    uint64_t results[] = {types[type].five, types[type].six, types[type].three, types[type].two};
    for (int op = ncclSum; op <= ncclMin; op++) {
      uint64_t output = 0;
      OK(ncclAllReduce(&input, &output, 1, type, op, r->comm, NULL));
      CHECK(output == results[op]);
    }
    // The scalar is three times one, and zero times the other.
    ncclRedOp_t scaled;
    uint64_t scalar = ~UINT64_C(0), output = 0;
    memcpy(&scalar, r->rank ? &(uint64_t){0} : &types[type].three, types[type].bytes);
    OK(ncclRedOpCreatePreMulSum(&scaled, &scalar, type, ncclScalarHostImmediate, r->comm));
    OK(ncclAllReduce(&input, &output, 1, type, scaled, r->comm, NULL));
    CHECK(output == types[type].six);
  }
}

CASE(types_and_operations) { in_threads(2, every_type); }

static void scaled_sums(rank* r) {
  int *src = new_ints(PART, 0), *early = new_ints(PART, -1), *late = new_ints(PART, -1), *scalar = new_ints(1, 1);
  ncclRedOp_t copied, read_late;
  OK(ncclRedOpCreatePreMulSum(&copied, scalar, ncclInt, ncclScalarHostImmediate, r->comm));
  OK(ncclRedOpCreatePreMulSum(&read_late, scalar, ncclInt, ncclScalarDevice, r->comm));
  *scalar = 10 * (r->rank + 1);
  OK(ncclGroupStart());
  OK(ncclAllReduce(src, early, PART, ncclInt, copied, r->comm, r->stream));
  OK(ncclAllReduce(src, late, PART, ncclInt, read_late, r->comm, r->stream));
  OK(ncclRedOpDestroy(copied, r->comm));
  OK(ncclRedOpDestroy(read_late, r->comm));
  OK(ncclGroupEnd());
  EXPECT_EACH(early, PART, 2 * i);
  EXPECT_EACH(late, PART, 30 * i);
}

CASE(pre_multiplied_sums) { in_threads(2, scaled_sums); }

// Some pairs, and rank 0 with itself, exchange nothing.
static size_t share(int from, int to) { return (from + to) % 3 * 50; }

static void check_shares(rank* r, const int* dst) {
  for (int peer = 0; peer < r->size; peer++) {
    EXPECT_EACH(dst + peer * PART, (int)share(peer, r->rank), 100 * peer + r->rank * PART + i);
    CHECK(dst[peer * PART + share(peer, r->rank)] < 0);
  }
}

static void uneven(rank* r) {
  int all = PART * r->size, *src = new_ints(all, 100 * r->rank), *dst = new_ints(all, -all);
  OK(ncclGroupStart());
  for (int peer = 0; peer < r->size; peer++) {
    OK(ncclRecv(dst + peer * PART, share(peer, r->rank), ncclInt, peer, r->comm, r->stream));
    OK(ncclSend(src + peer * PART, share(r->rank, peer), ncclInt, peer, r->comm, r->stream));
  }
  OK(ncclGroupEnd());
  check_shares(r, dst);

  size_t counts[MAX_RANKS], offsets[MAX_RANKS];
  for (int peer = 0; peer < r->size; peer++) counts[peer] = share(r->rank, peer), offsets[peer] = peer * PART;
  dst = new_ints(all, -all);
  OK(ncclAlltoAllv(src, counts, offsets, dst, counts, offsets, ncclInt, r->comm, r->stream));
  check_shares(r, dst);

  dst = new_ints(all, -all);
  OK(ncclGroupStart());
  OK(ncclAllToAllv(src, counts, offsets, dst, counts, offsets, ncclInt, r->comm, r->stream));
  memset(counts, 0xff, sizeof counts);
  OK(ncclGroupEnd());
  check_shares(r, dst);
  OK(ncclAllToAll(src, dst, PART, ncclInt, r->comm, r->stream));
  EXPECT_EACH(dst, all, 100 * (i / PART) + r->rank * PART + i % PART);
}

CASE(uneven_exchanges) { in_threads(3, uneven); }

static void nothing(rank* r) {
  if (r->rank == 0) OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, r->comm, r->stream));  // which involves no peer
  int* data = new_ints(1, r->rank + 5);
  for (int count = 0; count <= 1; count++) {
    OK(r->rank ? ncclRecv(count ? data : NULL, count, ncclInt, 0, r->comm, r->stream)
               : ncclSend(count ? data : NULL, count, ncclInt, 1, r->comm, r->stream));
  }
  EXPECT_EACH(data, 1, 5);
  check_sum(r->comm, r->stream);
}

CASE(zero_counts) { in_threads(2, nothing); }

static void registered(rank* r) {
  enum { COUNT = 300000 };
  int *src, *dst = new_ints(COUNT, -1);
  OK(ncclMemAlloc((void**)&src, COUNT * sizeof *src));
  for (int i = 0; i < COUNT; i++) src[i] = 100 * r->rank + i;
  for (int round = 0; round < 2; round++) {
    void *handle, *address;
    ncclWindow_t windows[3];
    OK(ncclGroupStart());
    OK(ncclCommRegister(r->comm, src, COUNT * sizeof *src, &handle));
    for (int i = 0; i < 3; i++) {  // the last repeats a buffer
      OK(ncclCommWindowRegister(r->comm, i ? dst : src, COUNT * sizeof *src, &windows[i], NCCL_WIN_COLL_SYMMETRIC));
    }
    OK(ncclGroupEnd());
    OK(ncclWinGetUserPtr(r->comm, windows[1], &address));
    CHECK(address == dst);
    OK(ncclAllReduce(src, dst, COUNT, ncclInt, round ? ncclMin : ncclSum, r->comm, r->stream));
    EXPECT_EACH(dst, COUNT, round ? i : summed(r, i));
    if (round) OK(ncclCommFinalize(r->comm));  // as PyTorch does before it deregisters
    OK(ncclCommDeregister(r->comm, handle));
    for (int i = 0; i < 3; i++) OK(ncclCommWindowDeregister(r->comm, windows[i]));
  }
  barrier(r);
  OK(ncclMemFree(src));
}

CASE(registration_and_windows) { in_threads(2, registered); }
