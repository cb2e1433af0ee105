// Keeps the program's signals and floating-point state away from the threads that Go starts.
//
// They inherit a mask that blocks everything, but Go's runtime then unblocks SIGCHLD, SIGPROF and SIGRTMIN, whose
// handlers would run on small goroutine stacks. Only a signal handler can change the mask of a thread that runs Go. So
// each thread starts with a signal pending that Go unblocks in the same call, and its handler blocks those three again
// before any goroutine has run. The signal is glibc's own for setuid, which no program can take or ignore.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "entry.h"

enum { SIGSETXID = 33 };

// As the kernel has it, because glibc refuses to handle its own signals for others.
typedef struct {
  void (*handler)(int, siginfo_t*, void*);
  unsigned long flags;
  void (*restorer)(void);
  uint64_t mask;
} kernel_action;

static kernel_action glibc_action;
static bool chained;

static void block_again(int number, siginfo_t* info, void* context) {
  if (info->si_code != SI_QUEUE) {
    glibc_action.handler(number, info, context);
    return;
  }
  sigset_t* mask = &((ucontext_t*)context)->uc_sigmask;
  sigaddset(mask, SIGCHLD);
  sigaddset(mask, SIGPROF);
  sigaddset(mask, SIGRTMIN);
}

// glibc has installed its handler by the time that a second thread runs.
static void chain_handler(void) {
  syscall(SYS_rt_sigaction, SIGSETXID, NULL, &glibc_action, sizeof glibc_action.mask);
  if (!(glibc_action.flags & SA_SIGINFO)) return;
  kernel_action ours = glibc_action;
  ours.handler = block_again;
  ours.mask = UINT64_MAX;  // or one of the three that is pending too would interrupt it, on Go's small signal stack
  chained = syscall(SYS_rt_sigaction, SIGSETXID, &ours, NULL, sizeof ours.mask) == 0;
}

static void mask_own_signal(int how) {
  uint64_t bit = UINT64_C(1) << (SIGSETXID - 1);
  syscall(SYS_rt_sigprocmask, how, &bit, NULL, sizeof bit);
}

static void leave_signal_pending(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, chain_handler);
  if (!chained) return;
  mask_own_signal(SIG_BLOCK);
  syscall(SYS_rt_tgsigqueueinfo, getpid(), syscall(SYS_gettid), SIGSETXID, &(siginfo_t){.si_code = SI_QUEUE});
}

void shoal_call_go_first(void (*function)(void)) {
  leave_signal_pending();
  function();
  mask_own_signal(SIG_UNBLOCK);  // it is still pending if the thread had run Go before
}

typedef struct {
  void* (*run)(void*);
  void* argument;
} start;

static void* start_thread(void* given) {
  start s = *(start*)given;
  free(given);
  shoal_default_fpenv();
  leave_signal_pending();
  return s.run(s.argument);
}

__typeof__(pthread_create) __real_pthread_create;

// The linker sends the core's calls of pthread_create here, and only Go's runtime makes any.
__attribute__((visibility("hidden"))) int __wrap_pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                                                                void* (*run)(void*), void* argument) {
  start* s = malloc(sizeof *s);
  if (!s) return EAGAIN;
  *s = (start){run, argument};
  int error = __real_pthread_create(thread, attributes, start_thread, s);
  if (error) free(s);
  return error;
}
