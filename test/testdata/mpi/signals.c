// The offload inside a program that has its own signal handlers and floating-point state.
#include <fenv.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>
#include <unistd.h>

#include "check.h"

static atomic_int ticks;

static void tick(int number) {
  volatile char room[64 << 10];
  for (size_t i = 0; i < sizeof room; i += 512) room[i] = (char)number;
  ticks++;
}

void plain_handlers(void) {
  sum(BY_SHOAL, 10, MPI_COMM_WORLD);
  signal(SIGALRM, tick);
  signal(SIGPROF, tick);
  const struct itimerval often = {{0, 500}, {0, 500}}, never = {0};
  setitimer(ITIMER_REAL, &often, NULL);
  setitimer(ITIMER_PROF, &often, NULL);
  for (int least = 0; least < 1000;) {
    sum(BY_SHOAL, 50000, MPI_COMM_WORLD);
    allreduce(BY_SHOAL, &(int){ticks}, &least, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  }
  setitimer(ITIMER_REAL, &never, NULL);
  setitimer(ITIMER_PROF, &never, NULL);
}

void rounding(void) {
  enum { COUNT = 30000 };
  static float values[COUNT];
  for (int i = 0; i < COUNT; i++) values[i] = rank == 0 ? 1 : 0x1p-30f;
  int mode = rank == 0 ? FE_UPWARD : FE_TONEAREST;
  fesetround(mode);
  allreduce(BY_SHOAL, MPI_IN_PLACE, values, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  volatile float one = 1, small = 0x1p-30f;
  CHECK((one + small > 1) == (mode == FE_UPWARD), "the rounding mode was not restored");
  fesetround(FE_TONEAREST);
  for (int i = 0; i < COUNT; i++) CHECK(values[i] == 1, "element %d is %a", i, values[i]);
}

static void leave(int unused) {
  (void)unused;
  puts("the handler exits");
  exit(3);
}

// Rank 0 waits for ranks that never come, so the job ends only if its handler does.
void exit_from_a_handler(void) {
  sum(BY_SHOAL, 10, MPI_COMM_WORLD);
  while (rank != 0) pause();
  signal(SIGALRM, leave);
  ualarm(200000, 0);
  sum(BY_SHOAL, 10, MPI_COMM_WORLD);
}
