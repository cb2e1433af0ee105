// The exchange of bench/windows with MPI. A put is followed by a flush and by a put of a flag, which the target polls.
// Usage: mpirun -n 2 put BYTES...
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kRounds = 9, kBatchBytes = 32 << 20, kMostTrips = 500, kStamp = 0x5a, kFlagBytes = 128, kPollsPerProgress = 64 };

// The memory starts with the flag.
typedef struct {
  MPI_Win window;
  char* memory;
  long sent, received;
} Contender;

static int rank;

static void put(Contender* c, int bytes) {
  MPI_Put(c->memory + kFlagBytes, bytes, MPI_BYTE, 1 - rank, kFlagBytes, bytes, MPI_BYTE, c->window);
  MPI_Win_flush(1 - rank, c->window);
  c->sent++;
  MPI_Put(&c->sent, 1, MPI_LONG, 1 - rank, 0, 1, MPI_LONG, c->window);
  MPI_Win_flush_local(1 - rank, c->window);
}

// Puts that travel as messages land only while the target calls the library.
static void await_flag(Contender* c, int polls_per_progress) {
  c->received++;
  for (int polls = 1, found; *(volatile long*)c->memory < c->received; polls++) {
    if (polls % polls_per_progress == 0) MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
  }
  __atomic_thread_fence(__ATOMIC_ACQUIRE);
}

static double batch(Contender* c, int bytes, int polls_per_progress) {
  memset(c->memory + kFlagBytes, rank == 0 ? kStamp : 0, bytes);
  MPI_Barrier(MPI_COMM_WORLD);
  int trips = kBatchBytes / bytes;
  trips = trips < 2 ? 2 : trips > kMostTrips ? kMostTrips : trips;
  const double start = MPI_Wtime();
  for (int i = 0; i < trips; i++) {
    if (rank == 0) put(c, bytes);
    await_flag(c, polls_per_progress);
    if (rank == 1) put(c, bytes);
  }
  const double elapsed = MPI_Wtime() - start;
  for (int i = 0; i < bytes; i++) {
    if (c->memory[kFlagBytes + i] != kStamp) MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  return elapsed * 1e6 / (2 * trips);
}

static int ascending(const void* a, const void* b) { return (*(double*)a > *(double*)b) - (*(double*)a < *(double*)b); }

static double median(Contender* c, int bytes, int polls_per_progress) {
  double samples[kRounds + 1];
  for (int round = 0; round <= kRounds; round++) samples[round] = batch(c, bytes, polls_per_progress);
  qsort(samples + 1, kRounds, sizeof(double), ascending);
  return samples[1 + kRounds / 2];
}

// The better of two ways to poll counts.
static double best(Contender* c, int bytes) {
  const double often = median(c, bytes, 1), seldom = median(c, bytes, kPollsPerProgress);
  return often < seldom ? often : seldom;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int i = 1; i < argc && atoi(argv[i]) > 0; i++) {
    const int bytes = atoi(argv[i]), length = kFlagBytes + (bytes + kFlagBytes - 1) / kFlagBytes * kFlagBytes;
    Contender both[2] = {{0}, {.memory = aligned_alloc(kFlagBytes, length)}};
    MPI_Win_allocate(length, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &both[0].memory, &both[0].window);
    MPI_Win_create(both[1].memory, length, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &both[1].window);
    double times[2];
    for (int which = 0; which < 2; which++) {
      Contender* c = &both[which];
      memset(c->memory, 0, kFlagBytes);
      MPI_Win_lock_all(MPI_MODE_NOCHECK, c->window);
      times[which] = best(c, bytes);
      MPI_Win_unlock_all(c->window);
      MPI_Win_free(&c->window);
    }
    free(both[1].memory);
    if (rank == 0)
      printf("%9d bytes | MPI_Win_allocate %9.2f us | MPI_Win_create %9.2f us\n", bytes, times[0], times[1]);
  }
  return MPI_Finalize();
}
