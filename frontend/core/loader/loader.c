#define _GNU_SOURCE
#include "loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CORE_FILE "libshoal-core.so"

static pthread_once_t once = PTHREAD_ONCE_INIT;
static const shoal_core* core;
static shoal_error failure;
static char core_path[PATH_MAX + sizeof CORE_FILE] = CORE_FILE;

// Runs at load, because the library's own path may be relative to a directory that the program then leaves.
__attribute__((constructor)) static void find_core(void) {
  Dl_info self;
  char path[PATH_MAX];
  if (!dladdr(&once, &self) || !realpath(self.dli_fname, path)) return;
  *strrchr(path, '/') = '\0';
  snprintf(core_path, sizeof core_path, "%s/" CORE_FILE, path);
}

// Go's runtime takes SIGPIPE and SIGURG, and moves every other handler to the signal stack. The core needs none of
// that: it keeps only the handlers of faults, which pass on those that are not Go's. Its threads inherit the mask.
static void* open_leaving_signals_alone(const char* path) {
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &previous);
  static struct sigaction before[NSIG];
  for (int number = 1; number < NSIG; number++) sigaction(number, NULL, &before[number]);
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  for (int number = 1; number < NSIG; number++) {
    struct sigaction now;
    if (number == SIGSEGV || number == SIGBUS || number == SIGFPE || sigaction(number, NULL, &now)) continue;
    bool moved = now.sa_handler == before[number].sa_handler && now.sa_flags != before[number].sa_flags;
    if (moved || number == SIGPIPE || number == SIGURG) sigaction(number, &before[number], NULL);
  }
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  return library;
}

static void load(void) {
  void* library = dlopen(CORE_FILE, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
  if (!library) library = open_leaving_signals_alone(core_path);
  if (!library) {
    snprintf(failure.message, sizeof failure.message, "%s; keep " CORE_FILE " beside Shoal's other libraries",
             dlerror());
    return;
  }
  const int* version = dlsym(library, "shoal_core_version");
  if (version && *version == SHOAL_CORE_VERSION) core = dlsym(library, "shoal_core_functions");
  if (!core) {
    snprintf(failure.message, sizeof failure.message,
             "the process's " CORE_FILE " is from another version of Shoal; take all its libraries from one build");
  }
}

const shoal_core* shoal_load_core(shoal_error* error) {
  pthread_once(&once, load);
  if (!core) *error = failure;
  return core;
}
