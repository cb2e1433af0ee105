// Put, signal and wait.
#include <signal.h>
#include <stdint.h>

#include "harness.h"

#define INVALID(call, text) GIVES(call, ncclInvalidArgument, text)

enum { PART = 20000, PART_BYTES = PART * sizeof(int) };

static ncclWindow_t window_over(ncclComm_t comm, int* ints, size_t count) {
  ncclWindow_t window;
  OK(ncclCommWindowRegister(comm, ints, count * sizeof *ints, &window, NCCL_WIN_COLL_SYMMETRIC));
  return window;
}

static ncclResult_t await(rank* r, int count, int peer, int signal, int context) {
  return ncclWaitSignal(1, &(ncclWaitSignalDesc_t){count, peer, signal, context}, r->comm, r->stream);
}

// The second round is one group with a collective, in which the wait comes first.
static void putting_to_all(rank* r) {
  int *parts = new_ints(r->size * PART, -1), *sum = new_ints(1, 1);
  ncclWindow_t window = window_over(r->comm, parts, r->size * PART);
  for (int grouped = 0; grouped <= 1; grouped++) {
    int* mine = new_ints(PART, 1000 * r->rank + grouped);
    ncclWaitSignalDesc_t wanted[MAX_RANKS];
    for (int peer = 0; peer < r->size; peer++) wanted[peer] = (ncclWaitSignalDesc_t){2, peer, 5, peer};
    if (grouped) {
      OK(ncclGroupStart());
      OK(ncclWaitSignal(r->size, wanted, r->comm, r->stream));
      OK(ncclAllReduce(sum, sum, 1, ncclInt, ncclSum, r->comm, r->stream));
    }
    for (int peer = 0; peer < r->size; peer++) {
      size_t start = r->rank * PART_BYTES;
      OK(ncclPutSignal(mine, 3, ncclInt8, peer, window, start, 5, r->rank, 0, r->comm, r->stream));
      OK(ncclPutSignal((char*)mine + 3, PART_BYTES - 3, ncclInt8, peer, window, start + 3, 5, r->rank, 0, r->comm,
                       r->stream));
    }
    OK(grouped ? ncclGroupEnd() : ncclWaitSignal(r->size, wanted, r->comm, r->stream));
    synchronize(r->stream);
    for (int i = 0; i < r->size * PART; i++) CHECK(parts[i] == 1000 * (i / PART) + grouped + i % PART);
    barrier(r);
  }
  CHECK(*sum == r->size);
  OK(ncclCommWindowDeregister(r->comm, window));
}

CASE(puts_in_threads) { in_threads(3, putting_to_all); }

CASE(puts_in_forked_processes) { in_processes(3, putting_to_all, -1); }

// A wait that took the signals of another counter would return before the value is put.
static void counting_apart(rank* r) {
  enum { CONTEXTS = 16, SIGNALS = 3 };
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.numRmaCtx = CONTEXTS, config.numRmaSig = SIGNALS, config.rmaEagerInit = 1;
  rank child = *r;
  OK(ncclCommSplit(r->comm, 0, r->rank, &child.comm, &config));
  for (int i = 1; r->rank == 0 && i < CONTEXTS * SIGNALS; i++) {  // with no window yet
    OK(ncclSignal(1, i % SIGNALS, i / SIGNALS, 0, child.comm, r->stream));
  }
  int* value = new_ints(1, r->rank ? 0 : 42);
  ncclWindow_t window = window_over(child.comm, value, 1);
  if (r->rank == 0) {
    pause_briefly();
    OK(ncclPutSignal(value, 1, ncclInt, 1, window, 0, 0, 0, 0, child.comm, r->stream));
    INVALID(ncclSignal(1, SIGNALS, 0, 0, child.comm, r->stream), "numRmaSig");
    INVALID(ncclSignal(1, 0, CONTEXTS, 0, child.comm, r->stream), "numRmaCtx");
  }
  for (int i = 0; r->rank == 1 && i < CONTEXTS * SIGNALS; i++) {
    OK(await(&child, 1, 0, i % SIGNALS, i / SIGNALS));
    synchronize(r->stream);
    CHECK(*value == 42);
  }
  synchronize(r->stream);
  barrier(r);
  OK(ncclCommDestroy(child.comm));
}

CASE(contexts_and_signal_indexes) { in_threads(2, counting_apart); }

CASE(one_thread_puts_for_all_ranks) {
  ncclComm_t comms[2];
  ncclWindow_t windows[2];
  cudaStream_t streams[2];
  int* parts[2];
  OK(ncclCommInitAll(comms, 2, (int[]){0, 0}));
  OK(ncclGroupStart());
  for (int i = 0; i < 2; i++) {
    streams[i] = new_stream(comms[i]), parts[i] = new_ints(2 * PART, 7 * i);
    OK(ncclCommWindowRegister(comms[i], parts[i], 2 * PART_BYTES, &windows[i], NCCL_WIN_DEFAULT));
  }
  OK(ncclGroupEnd());
  OK(ncclGroupStart());
  for (int i = 0; i < 2; i++) {
    OK(ncclPutSignal(parts[i], PART, ncclInt, 1 - i, windows[i], PART_BYTES, 0, 0, 0, comms[i], streams[i]));
    OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = 1 - i}, comms[i], streams[i]));
  }
  OK(ncclGroupEnd());
  for (int i = 0; i < 2; i++) synchronize(streams[i]);
  for (int i = 0; i < 2 * PART; i++) CHECK(parts[i % 2][PART + i / 2] == 7 * (1 - i % 2) + i / 2);
  for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]));
}

static void putting_badly(rank* r) {
  int *memory = new_ints(30, 0), *source = new_ints(20, 100);
  if (r->rank == 0) INVALID(ncclSignal(1, 0, 0, 0, r->comm, r->stream), "window first");
  ncclWindow_t window = window_over(r->comm, memory + 10, r->rank ? 10 : 20);
#define PUT(count, peer, window, offset, flags) \
  ncclPutSignal(source, count, ncclInt, peer, window, offset, 0, 0, flags, r->comm, r->stream)
  if (r->rank == 0) {
    INVALID(PUT(11, 1, window, 0, 0), "the window of rank 1");
    INVALID(PUT(1, 1, window, 37, 0), "the window of rank 1");
    INVALID(PUT(1, 1, window, SIZE_MAX, 0), "the window of rank 1");
    INVALID(PUT(SIZE_MAX, 1, window, 0, 0), "");
    INVALID(PUT(1, 2, window, 0, 0), "no rank 2");
    INVALID(PUT(1, 1, NULL, 0, 0), "no window");
    INVALID(PUT(1, 1, window, 0, 1), "flags");
    INVALID(await(r, 0, 1, 0, 0), "opCnt");
    INVALID(await(r, 1, 1, -1, 0), "no signal -1");
    INVALID(ncclWaitSignal(1, NULL, r->comm, r->stream), "descriptors");
    INVALID(ncclWaitSignal(2, (ncclWaitSignalDesc_t[]){{1, 1}, {1, 9}}, r->comm, r->stream), "no rank 9");
    OK(ncclGroupStart());
    OK(PUT(1, 1, window, 0, 0));
    OK(PUT(11, 1, window, 0, 0));
    INVALID(ncclGroupEnd(), "the window of rank 1");
  }
  OK(PUT(0, 1 - r->rank, window, 0, 0));
  OK(await(r, 1, 1 - r->rank, 0, 0));
  synchronize(r->stream);
  for (int i = 0; i < 30; i++) CHECK(memory[i] == i);
  barrier(r);
  OK(ncclCommWindowDeregister(r->comm, window));
  if (r->rank == 0) INVALID(PUT(1, 1, window, 0, 0), "no window");
}

CASE(a_bad_put_writes_nothing) { in_threads(2, putting_badly); }

static void waiting_for_the_dead(rank* r) {
  window_over(r->comm, new_ints(1, 0), 1);
  barrier(r);
  if (r->rank == 1) raise(SIGKILL);
  GIVES(await(r, 1, 1, 0, 0), ncclRemoteError, "rank 1");
}

CASE(a_wait_names_a_killed_peer_in_forked_processes) { in_processes(2, waiting_for_the_dead, 1); }
