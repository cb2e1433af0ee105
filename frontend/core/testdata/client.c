// Uses the core as a front end does, with two ranks as threads. Prints what is wrong.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "loader.h"

static const shoal_core* core;
static shoal_id id;
static _Thread_local shoal_error e;
static _Atomic int idled;

#define CHECK(condition)                                          \
  if (!(condition)) {                                             \
    printf("line %d: %s: %s\n", __LINE__, #condition, e.message); \
    exit(1);                                                      \
  }

static int note_idling(void* cancel) { return idled = 1, cancel != NULL; }

static void use_bools_and_shorts(shoal_comm comm, int rank) {
  uint8_t bools[3] = {1, rank, 0};
  int16_t shorts[2] = {-300, 1000 * rank};
  shoal_call calls[2] = {
      {comm, SHOAL_ALL_REDUCE, SHOAL_BOOL, SHOAL_AVG, .dst = bools, .src = bools, .count = 3},
      {comm, SHOAL_ALL_REDUCE, SHOAL_INT16, SHOAL_SUM, .dst = shorts, .src = shorts, .count = 2},
  };
  CHECK(core->run(calls, 2, NULL, &e) == SHOAL_INVALID && strstr(e.message, "bools have no average"));
  calls[0].op = SHOAL_SUM;
  CHECK(core->run(calls, 2, NULL, &e) == SHOAL_OK);
  CHECK(bools[0] == 1 && bools[1] == 1 && bools[2] == 0 && shorts[0] == -600 && shorts[1] == 1000);
}

static void use_tags_and_a_queue(shoal_comm comm, int rank) {
  int32_t mine = 10 + rank, theirs = 0, source = SHOAL_ANY_RANK;
  shoal_call receive = {comm, SHOAL_RECV_TAGGED, SHOAL_INT32, .root = SHOAL_ANY_RANK, .dst = &theirs, .count = 1};
  receive.tag = rank, receive.source = &source;
  shoal_work work;
  shoal_queue queue;
  int done = 1;
  CHECK(core->start(&receive, 1, 0, &work, &e) == SHOAL_OK);
  CHECK(core->queue_new(&queue, &e) == SHOAL_OK && core->watch(work, queue, 77, &e) == SHOAL_OK);
  CHECK(core->wait_for(work, NULL, 1000000, &done, &e) == SHOAL_OK && !done);

  shoal_call barrier = {.comm = comm, .collective = SHOAL_BARRIER};
  shoal_call send = {comm, SHOAL_SEND_TAGGED, SHOAL_INT32, .root = !rank, .src = &mine, .count = 1, .tag = !rank};
  uint64_t token = 0;
  CHECK(core->run(&barrier, 1, NULL, &e) == SHOAL_OK && core->run(&send, 1, NULL, &e) == SHOAL_OK);
  CHECK(core->queue_next(queue, &token, &e) == SHOAL_OK && token == 77 && theirs == 11 - rank && source == !rank);
  CHECK(core->wait_for(work, NULL, 0, &done, &e) == SHOAL_OK && done && core->finish(work, NULL, &e) == SHOAL_OK);
  CHECK(core->queue_end(queue, &e) == SHOAL_OK && core->queue_next(queue, &token, &e) == SHOAL_CLOSED);
}

static void run_rank(int rank) {
  shoal_comm comm;
  shoal_membership membership = {.id = id, .rank = rank, .size = 2, .device = -1};
  CHECK(core->join(&membership, NULL, &comm, &e) == SHOAL_OK);

  // Rank 1 comes only when rank 0's idle function has run.
  float values[3] = {1, 2, rank}, factor = rank + 1;
  shoal_call sum = {comm, SHOAL_ALL_REDUCE, SHOAL_FLOAT32, .dst = values, .src = values, .count = 3};
  sum.factor_kind = SHOAL_FACTOR_VALUE;
  memcpy(&sum.factor, &factor, sizeof factor);
  while (rank == 1 && !idled) usleep(1000);
  CHECK(core->run(&sum, 1, &(shoal_wait){.idle = note_idling, .idle_ns = 1000}, &e) == SHOAL_OK);
  CHECK(values[0] == 3 && values[1] == 6 && values[2] == 2);
  int64_t ns = 0;
  CHECK(core->estimate(&sum, 1, &ns, &e) == SHOAL_OK && ns > 0);

  int32_t mine[2] = {10 + rank, 20 + rank}, all[3] = {0}, theirs = 0;
  const int64_t counts[2] = {1, 2};
  shoal_call group[3] = {
      {comm, SHOAL_RECV, SHOAL_INT32, .root = !rank, .dst = &theirs, .count = 1},
      {comm, SHOAL_ALL_GATHER_V, SHOAL_INT32, .dst = all, .src = mine, .dst_counts = counts},
      {comm, SHOAL_SEND, SHOAL_INT32, .root = !rank, .count = 1},
  };
  CHECK(core->run(group, 3, NULL, &e) == SHOAL_INVALID && strstr(e.message, "source is null"));
  group[2].src = mine;
  shoal_work work;
  CHECK(core->start(group, 3, 0, &work, &e) == SHOAL_OK && core->finish(work, NULL, &e) == SHOAL_OK);
  CHECK(theirs == 11 - rank && all[0] == 10 && all[1] == 11 && all[2] == 21);
  CHECK(core->finish(work, NULL, &e) == SHOAL_INVALID);

  CHECK(core->set_timeout(comm, 0, &e) == SHOAL_OK);
  use_bools_and_shorts(comm, rank);
  use_tags_and_a_queue(comm, rank);

  shoal_comm child;
  CHECK(core->split(comm, rank - 1, 0, NULL, &child, &e) == SHOAL_OK && (child != 0) == rank);
  static _Atomic int has_split;
  if (rank == 0) {
    while (!has_split) usleep(1000);
    CHECK(core->run(&sum, 1, &(shoal_wait){.idle = note_idling, .idle_argument = &e}, &e) == SHOAL_ABORTED);
  } else {
    has_split = 1;
    while (core->health(comm, &e) == SHOAL_OK) usleep(1000);
    CHECK(strstr(e.message, "rank 0") && core->close(child, &e) == SHOAL_OK);
    int blamed[2], count;
    CHECK(core->culprits(comm, blamed, &count, &e) == SHOAL_OK && count == 1 && blamed[0] == 0);
  }
  CHECK(core->close(comm, &e) == SHOAL_OK && core->health(comm, &e) == SHOAL_CLOSED);
}

static void* run_second_rank(void* unused) { return run_rank(1), unused; }

int main(void) {
  CHECK(core = shoal_load_core(&e));
  setenv("SHOAL_TIMEOUT", "soon", 1);
  CHECK(core->new_id(&id, &e) != SHOAL_OK && strstr(e.message, "soon"));
  setenv("SHOAL_TIMEOUT", "60s", 1);
  CHECK(core->new_id(&id, &e) == SHOAL_OK);

  pthread_t second;
  pthread_create(&second, NULL, run_second_rank, NULL);
  run_rank(0);
  pthread_join(second, NULL);

  if (fork() == 0) _exit(core->new_id(&id, &e));
  int status;
  CHECK(wait(&status) > 0 && WEXITSTATUS(status) == SHOAL_FORKED);
  return 0;
}
