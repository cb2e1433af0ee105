// Makes a program's thread fit to run Go, whatever the program has done to it.
//
// A signal handler without SA_ONSTACK runs on the stack that it interrupts, and a goroutine's is a few KiB. Blocking
// signals would cost every call two system calls. So a thread's goroutine gets a stack as large as a thread's instead,
// which the core's build keeps from shrinking. That is not enough on arm64, where Go stores below the stack pointer:
// there SHOAL_MASK_SIGNALS holds signals back during a call, and a wait delivers them from C.
#include "entry.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { SIGNAL_STACK_BYTES = 8 << 20, GUARD_BYTES = 64 << 10 };

void shoal_go_grow_stack(void);

static _Thread_local struct {
  shoal_entry* volatile entry;  // null while the thread runs the program's own code
  uintptr_t signal_stack;       // zero before its first call
  size_t signal_stack_bytes;
} self __attribute__((tls_model("initial-exec")));

static bool forked;
static sigset_t asynchronous;
static pthread_key_t own_signal_stack;

static void note_fork(void) { forked = true; }

static void free_signal_stack(void* mapped) {
  self.signal_stack = 0;  // a later destructor may still make a call
  stack_t current;
  sigaltstack(NULL, &current);
  if (current.ss_sp == (char*)mapped + GUARD_BYTES && sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL)) return;
  munmap(mapped, GUARD_BYTES + SIGNAL_STACK_BYTES);
}

__attribute__((constructor)) static void prepare_process(void) {
  pthread_atfork(NULL, NULL, note_fork);
  pthread_key_create(&own_signal_stack, free_signal_stack);
  sigfillset(&asynchronous);
  const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&asynchronous, faults[i]);
}

// Go would give a thread without a signal stack one of 32 KiB, which the program's SA_ONSTACK handlers then use too.
static bool provide_signal_stack(stack_t* stack) {
  sigaltstack(NULL, stack);
  if (!(stack->ss_flags & SS_DISABLE)) return true;
  char* mapped = mmap(NULL, GUARD_BYTES + SIGNAL_STACK_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (mapped == MAP_FAILED) return false;
  mprotect(mapped, GUARD_BYTES, PROT_NONE);
  pthread_setspecific(own_signal_stack, mapped);
  *stack = (stack_t){.ss_sp = mapped + GUARD_BYTES, .ss_size = SIGNAL_STACK_BYTES};
  return sigaltstack(stack, NULL) == 0;
}

static bool prepare_thread(void) {
  sigset_t mask;
  stack_t stack;
  pthread_sigmask(SIG_BLOCK, &asynchronous, &mask);
  bool ready = provide_signal_stack(&stack);
  if (ready) {
    shoal_call_go_first(shoal_go_grow_stack);
    self.signal_stack = (uintptr_t)stack.ss_sp, self.signal_stack_bytes = stack.ss_size;
  }
  pthread_sigmask(SIG_SETMASK, &mask, NULL);
  return ready;
}

// Go leaves the signal stack, so a second handler would start at its top again and overwrite the one that is calling.
static bool must_mask(const void* frame) {
#ifdef SHOAL_MASK_SIGNALS
  (void)frame;
  return true;
#else
  return (uintptr_t)frame - self.signal_stack < self.signal_stack_bytes;
#endif
}

static void take_over(shoal_entry* entry) {
  self.entry = entry;
  entry->fpenv = shoal_default_fpenv();
  if ((entry->masked = must_mask(entry))) pthread_sigmask(SIG_BLOCK, &asynchronous, &entry->mask);
}

int shoal_enter(shoal_entry* entry, shoal_error* e) {
  if (forked) {
    strcpy(e->message,
           "this process was forked from one that had already used Shoal, and cannot use it; fork before the first "
           "communicator or ID is made, or start processes afresh (in Python, with the spawn method)");
    return SHOAL_FORKED;
  }
  if (self.entry) {
    strcpy(e->message, "a signal handler has interrupted another call; set a flag there, and make this call later");
    return SHOAL_REENTERED;
  }
  take_over(entry);
  if (self.signal_stack || prepare_thread()) return SHOAL_OK;
  snprintf(e->message, sizeof e->message, "cannot map a stack for signals: %s; raise ulimit -v", strerror(errno));
  shoal_leave(entry);
  return SHOAL_SYSTEM;
}

void shoal_leave(const shoal_entry* entry) {
  shoal_restore_fpenv(entry->fpenv);
  self.entry = NULL;
  if (entry->masked) pthread_sigmask(SIG_SETMASK, &entry->mask, NULL);
}

int shoal_call_idle(const shoal_wait* w) {
  shoal_entry* entry = self.entry;
  shoal_leave(entry);
  int result = w->idle(w->idle_argument);
  take_over(entry);
  return result;
}

void shoal_deliver_signals(void) {
  const shoal_entry* entry = self.entry;
  if (!entry->masked) return;
  pthread_sigmask(SIG_SETMASK, &entry->mask, NULL);
  pthread_sigmask(SIG_BLOCK, &asynchronous, NULL);
}
