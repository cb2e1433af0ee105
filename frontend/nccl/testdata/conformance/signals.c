// The library lives in a program that has its own signal handlers and floating-point state.
#define _GNU_SOURCE
#include <dirent.h>
#include <fenv.h>
#include <malloc.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "harness.h"

static atomic_int handled;

// It needs far more stack than a goroutine or Go's signal stack has.
static void use_much_stack(int number) {
  volatile char room[256 << 10];
  for (size_t i = 0; i < sizeof room; i += 512) room[i] = (char)number;
  handled++;
}

#define KINDS SIGALRM, SIGUSR1, SIGCHLD, SIGPROF, SIGURG, SIGPIPE, SIGRTMIN, SIGWINCH, SIGUSR2
enum { KIND_COUNT = 9, STORM = 10000 };

static pthread_t callers[2];
static atomic_bool calm;

// Half go to the process, which this thread does not take, and half to the threads that make calls.
static void* storm(void* unused) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, NULL);
  for (int i = 0; handled < STORM; i++) {
    int number = (int[]){KINDS}[i / 4 % KIND_COUNT];
    CHECK(i % 2 ? kill(getpid(), number) == 0 : pthread_kill(callers[i / 2 % 2], number) == 0);
    usleep(20);
  }
  calm = true;
  return unused;
}

// Any thread that runs Go's goroutines must block every signal that is no fault.
static void check_own_threads_block_signals(void) {
  int blocking = 0;
  DIR* threads = opendir("/proc/self/task");
  for (struct dirent* thread; (thread = readdir(threads));) {
    char path[300], line[256];
    snprintf(path, sizeof path, "/proc/self/task/%s/status", thread->d_name);
    FILE* status = fopen(path, "r");
    for (unsigned long long mask; status && fgets(line, sizeof line, status);) {
      if (sscanf(line, "SigBlk: %llx", &mask) != 1 || !(mask >> (SIGTERM - 1) & 1)) continue;
      for (int i = 0; i < KIND_COUNT; i++) CHECK(mask >> ((int[]){KINDS}[i] - 1) & 1);
      blocking++;
    }
    if (status) fclose(status);
  }
  closedir(threads);
  CHECK(blocking >= 2);
}

static void in_a_storm(rank* r) {
  enum { MOST = 50000 };
  static pthread_t stormer;
  callers[r->rank] = pthread_self();
  int *values = new_ints(MOST, 0), *sums = new_ints(MOST, 0), *over = new_ints(1, 0);
  barrier(r);
  if (r->rank == 0) {
    for (int i = 0; i < KIND_COUNT; i++) signal((int[]){KINDS}[i], use_much_stack);
    sigaction(SIGUSR2, &(struct sigaction){.sa_handler = use_much_stack, .sa_flags = SA_ONSTACK | SA_RESTART}, NULL);
    CHECK(pthread_create(&stormer, NULL, storm, NULL) == 0);
  }
  for (int round = 0; !*over; round++) {
    int count = round % 2 ? 10 : emulated() ? 1000 : MOST;
    OK(ncclAllReduce(values, sums, count, ncclInt, ncclSum, r->comm, r->stream));
    *over = calm;
    OK(ncclAllReduce(over, over, 1, ncclInt, ncclMin, r->comm, r->stream));
    synchronize(r->stream);
    CHECK(sums[count - 1] == 2 * (count - 1));
    if (round % 256 != 0 || emulated()) continue;
    ncclComm_t child;  // which makes garbage, so that Go collects it and would shrink stacks
    OK(ncclCommSplit(r->comm, 0, 0, &child, NULL));
    OK(ncclCommDestroy(child));
  }
  if (r->rank == 0) pthread_join(stormer, NULL);
  if (r->rank == 0) check_own_threads_block_signals();
  barrier(r);
}

CASE(plain_handlers_survive_a_storm) {
  setenv("GOGC", "5", 1);
  in_threads(2, in_a_storm);
  CHECK(handled >= STORM);
}

// Go's runtime unblocks these on every thread that it starts or is called from.
CASE(blocked_signals_stay_pending) {
  const int numbers[] = {SIGCHLD, SIGPROF, SIGRTMIN};
  sigset_t blocked;
  sigemptyset(&blocked);
  for (int i = 0; i < 3; i++) signal(numbers[i], use_much_stack), sigaddset(&blocked, numbers[i]);
  pthread_sigmask(SIG_BLOCK, &blocked, NULL);
  for (int i = 0; i < 3; i++) CHECK(kill(getpid(), numbers[i]) == 0);
  ncclComm_t comm;
  OK(ncclCommInitAll(&comm, 1, NULL));
  OK(ncclCommDestroy(comm));
  CHECK(handled == 0);
  pthread_sigmask(SIG_UNBLOCK, &blocked, NULL);
  CHECK(handled == 3);
}

CASE(loading_leaves_dispositions_alone) {
  signal(SIGUSR1, use_much_stack);
  struct sigaction before[3], after;
  const int numbers[] = {SIGUSR1, SIGPIPE, SIGURG};
  for (int i = 0; i < 3; i++) sigaction(numbers[i], NULL, &before[i]);
  ncclComm_t comm;
  OK(ncclCommInitAll(&comm, 1, NULL));
  for (int i = 0; i < 3; i++) {
    sigaction(numbers[i], NULL, &after);
    CHECK(after.sa_handler == before[i].sa_handler && !(after.sa_flags & SA_ONSTACK));
  }
  CHECK(setuid(getuid()) == 0);  // which needs a signal of glibc's to reach every thread
  OK(ncclCommDestroy(comm));
}

CASE(a_log_without_a_reader_ends_nothing) {
  int ends[2];
  signal(SIGPIPE, SIG_IGN);
  CHECK(pipe(ends) == 0 && dup2(ends[1], STDOUT_FILENO) >= 0 && close(ends[0]) == 0);
  setenv("NCCL_DEBUG", "INFO", 1);
  ncclComm_t comm;
  OK(ncclCommInitAll(&comm, 1, NULL));
  OK(ncclCommDestroy(comm));
}

static ncclComm_t doomed;

static void abort_doomed(int unused) { (void)unused, OK(ncclCommAbort(doomed)); }
static void abort_and_exit(int unused) { abort_doomed(unused), exit(0); }
static void just_exit(int unused) { (void)unused, exit(0); }
static void destroy_doomed(void) { OK(ncclCommDestroy(doomed)); }

static struct {
  void (*handler)(int);
  int flags;
  bool busy;  // the signal comes while calls flow, and not during a wait
  const char* heard;
} ending;

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static void terminated(rank* r) {
  enum { COUNT = 1 << 18 };
  int* values = new_ints(COUNT, 0);
  double start = now();
  if (r->rank == 0) {
    doomed = r->comm, r->comm = NULL;
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = ending.handler, .sa_flags = ending.flags}, NULL);
    if (ending.handler == just_exit) atexit(destroy_doomed);
    timer_t timer;
    CHECK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGTERM}, &timer) == 0);
    CHECK(timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 200000000}}, NULL) == 0);
  }
  if (r->rank == 0 || ending.busy) {
    while (ncclAllReduce(values, values, COUNT, ncclInt, ncclMax, r->rank ? r->comm : doomed, NULL) == ncclSuccess) {
    }
  }
  CHECK(r->rank != 0 || ending.handler == abort_doomed);
  if (r->rank != 0) GIVES(await_failure(r->comm), ncclRemoteError, ending.heard);
  CHECK(now() - start < 20);  // against SHOAL_TIMEOUT's 60
}

static void end_by_signal(void (*handler)(int), const char* heard) {
  for (int i = 0; i < 4; i++) {
    bool busy = i % 2;
    // Between two calls there is nothing to abort, and the peers then hear that the rank has closed or exited.
    ending = (__typeof__(ending)){handler, i / 2 ? SA_ONSTACK : 0, busy, busy ? "rank 0" : heard};
    in_processes(2, terminated, -1);
  }
}

CASE(a_handler_aborts_and_exits_in_forked_processes) { end_by_signal(abort_and_exit, "called Abort"); }
CASE(a_handler_aborts_and_returns_in_forked_processes) { end_by_signal(abort_doomed, "called Abort"); }
CASE(a_handler_exits_through_a_destructor_in_forked_processes) { end_by_signal(just_exit, "rank 0"); }

static ssize_t raise_instead(void* unused, const char* text, size_t bytes) {
  (void)unused, (void)text;
  if (doomed) raise(SIGTERM);
  doomed = NULL;
  return bytes;
}

// malloc_stats writes to stderr while it holds the lock of the main thread's heap.
static void terminated_in_malloc(rank* r) {
  if (r->rank != 0) {
    int value = 0;
    GIVES(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, r->comm, NULL), ncclRemoteError, "rank 0");
    return;
  }
  doomed = r->comm, r->comm = NULL;
  signal(SIGTERM, abort_doomed);
  FILE* usual = stderr;
  stderr = fopencookie(NULL, "w", (cookie_io_functions_t){.write = raise_instead});
  setvbuf(stderr, NULL, _IONBF, 0);
  alarm(30);
  malloc_stats();
  stderr = usual;
  CHECK(!doomed);
}

CASE(a_handler_that_interrupts_malloc_aborts_in_forked_processes) { in_processes(2, terminated_in_malloc, -1); }

static void flush_denormals(void) {
#ifdef __x86_64__
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
}

// Rank 0 flushes denormals, rounds up and traps. It has done so since before the library was loaded.
static void in_an_odd_state(rank* r) {
  if (r->rank != 0) fesetenv(FE_DFL_ENV);
  feclearexcept(FE_ALL_EXCEPT);
  fenv_t before, after;
  fegetenv(&before);
  // A denormal; 1 + 2^-30, which rounds down; and infinities that cancel.
  const uint32_t terms[2][3] = {{1000, 0x3f800000, 0x7f800000}, {1000, 0x30800000, 0xff800000}};
  const uint32_t sums[3] = {2000, 0x3f800000, 0x7fffffff};
  for (int count = 3; count <= 300000; count *= 100) {
    uint32_t* values = (uint32_t*)new_ints(count, 0);
    for (int i = 0; i < count; i++) values[i] = terms[r->rank][i % 3];
    OK(ncclAllReduce(values, values, count, ncclFloat, ncclSum, r->comm, r->stream));
    fegetenv(&after);
    CHECK(memcmp(&before, &after, sizeof before) == 0);
    for (int i = 0; i < count; i++) CHECK(values[i] == sums[i % 3]);
  }
}

CASE(the_floating_point_state_changes_nothing_in_forked_processes) {
  flush_denormals();
  fesetround(FE_UPWARD);
  feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
  in_processes(2, in_an_odd_state, -1);
}
