// The state of the process: its core, and its last error.
#include "library.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const shoal_core* _Atomic core;
bool forked;

static atomic_bool loading;
static pthread_mutex_t error_lock = PTHREAD_MUTEX_INITIALIZER;
static shoal_error last_error;
static _Thread_local shoal_error own_error;

static _Thread_local volatile int locks_held;

void lock(pthread_mutex_t* mutex) {
  locks_held++;
  pthread_mutex_lock(mutex);
}

void unlock(pthread_mutex_t* mutex) {
  pthread_mutex_unlock(mutex);
  locks_held--;
}

bool reentered(void) {
  shoal_error ignored;
  return locks_held > 0 || (core && core->check_thread(&ignored) == SHOAL_REENTERED);
}

int start_thread(pthread_t* thread, void* (*run)(void*), void* argument) {
  sigset_t all, previous;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);  // a fault should still be reported
  sigdelset(&all, SIGBUS);
  pthread_sigmask(SIG_BLOCK, &all, &previous);
  int error = pthread_create(thread, NULL, run, argument);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  return error;
}

static _Thread_local volatile bool holds_error_lock;

static void lock_error(void) {
  holds_error_lock = true;
  lock(&error_lock);
}

static void unlock_error(void) {
  unlock(&error_lock);
  holds_error_lock = false;
}

static void enter_child(void) {
  forked = loading;
  unlock_error();
}

__attribute__((constructor)) static void watch_for_forks(void) {
  pthread_atfork(lock_error, unlock_error, enter_child);
}

ncclResult_t refuse_forked(void) {
  return recall(ncclInvalidUsage,
                "this process was forked from one that had already used NCCL, and cannot use it; fork before the "
                "first ID, communicator or ncclMemAlloc, or start processes afresh (in Python, with the spawn method)");
}

// Reports whether the text differs from the one before.
static bool set_last_error(const char* text) {
  lock_error();
  bool fresh = strcmp(last_error.message, text) != 0;
  snprintf(last_error.message, sizeof last_error.message, "%s", text);
  unlock_error();
  return fresh;
}

static void note_lateness(const char* text) { set_last_error(text); }

ncclResult_t load_core(void) {
  if (forked) return refuse_forked();
  if (core) return ncclSuccess;
  loading = true;
  shoal_error error;
  const shoal_core* loaded = shoal_load_core(&error);
  if (!loaded) {
    fprintf(stderr, "shoal: %s\n", error.message);  // the log is in the core
    return recall(ncclSystemError, error.message);
  }
  loaded->on_lateness(note_lateness, &error);
  core = loaded;
  return ncclSuccess;
}

// A signal handler may have interrupted the lock's holder.
static bool remember(const char* text) {
  snprintf(own_error.message, sizeof own_error.message, "%s", text);
  return !holds_error_lock && set_last_error(text);
}

const char* thread_error(void) { return own_error.message; }

// With a bad setting there is no log, and many programs never ask for the last error.
static void write_log(int level, const char* subsystem, const char* text) {
  shoal_error ignored;
  if (!core || forked || core->log(level, subsystem, text, &ignored) == SHOAL_OK) return;
  if (level >= SHOAL_LOG_WARN) fprintf(stderr, "shoal: %s\n", text);
}

ncclResult_t recall(ncclResult_t result, const char* text) {
  remember(text);
  return result;
}

ncclResult_t fail(ncclResult_t result, const char* format, ...) {
  shoal_error error;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error.message, sizeof error.message, format, arguments);
  va_end(arguments);
  if (remember(error.message)) write_log(SHOAL_LOG_WARN, "INIT", error.message);
  return result;
}

ncclResult_t fail_with(int status, const shoal_error* error) { return fail(result_of(status), "%s", error->message); }

ncclResult_t out_of_memory(void) { return fail(ncclSystemError, "the process is out of host memory"); }

void inform(const char* subsystem, const char* format, ...) {
  shoal_error note;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(note.message, sizeof note.message, format, arguments);
  va_end(arguments);
  write_log(SHOAL_LOG_INFO, subsystem, note.message);
}

ncclResult_t result_of(int status) {
  switch (status) {
    case SHOAL_OK:
      return ncclSuccess;
    case SHOAL_INVALID:
      return ncclInvalidArgument;
    case SHOAL_CLOSED:
    case SHOAL_MISMATCH:
    case SHOAL_FORKED:
    case SHOAL_REENTERED:
      return ncclInvalidUsage;
    case SHOAL_RANK_LOST:
    case SHOAL_ABORTED:
    case SHOAL_TIMEOUT:  // CuPy does not know ncclTimeout
      return ncclRemoteError;
    case SHOAL_DEVICE:
      return ncclUnhandledCudaError;
    default:
      return ncclSystemError;
  }
}

EXPORT(ncclResult_t, ncclGetVersion, int* version) {
  TRY(check_pointer(version, "the version"));
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

// Some programs match the first words, which are NCCL's.
EXPORT(const char*, ncclGetErrorString, ncclResult_t result) {
  static const char* const texts[ncclNumResults] = {
      [ncclSuccess] = "no error",
      [ncclUnhandledCudaError] = "unhandled cuda error (ncclGetLastError has the details)",
      [ncclSystemError] = "unhandled system error (ncclGetLastError has the details)",
      [ncclInternalError] = "internal error (ncclGetLastError has the details)",
      [ncclInvalidArgument] = "invalid argument (ncclGetLastError has the details)",
      [ncclInvalidUsage] = "invalid usage (ncclGetLastError has the details)",
      [ncclRemoteError] = "remote process exited, aborted or timed out (ncclGetLastError names it)",
      [ncclInProgress] = "NCCL operation in progress",
      [ncclTimeout] = "timeout",
  };
  return (unsigned)result < ncclNumResults ? texts[result] : "unknown result code";
}

EXPORT(const char*, ncclGetLastError, ncclComm_t comm) {
  (void)comm;
  static _Thread_local shoal_error copy;  // which no other thread's error overwrites while it is read
  if (holds_error_lock) return own_error.message;
  lock_error();
  copy = last_error;
  unlock_error();
  return copy.message;
}

// There is nothing to reset: each new communicator reads the environment.
EXPORT(void, ncclResetDebugInit, void) {}

__attribute__((visibility("default"))) void ncclResetDebugInitInternal(void) {}
