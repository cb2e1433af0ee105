#define _GNU_SOURCE
#include "host.h"

#include <dlfcn.h>
#include <string.h>

// RCCL 2.27.7 for ROCm 7.2 put an error level before the others, so info became 4. Earlier builds of that
// version drop such messages; errors at level 1 show in both.
#define FIRST_RCCL_WITH_ERRORS 22707

static void discard(int level, unsigned long subsystems, const char* file, int line, const char* format, ...) {
  (void)level, (void)subsystems, (void)file, (void)line, (void)format;
}

// Returns 0 unless the function is in RCCL.
static int rccl_version(void* function) {
  Dl_info owner;
  if (!dladdr(function, &owner) || !owner.dli_fname || !strstr(basename(owner.dli_fname), "rccl")) return 0;
  void* library = dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return 0;
  int version = 0;
  int (*get_version)(int*) = dlsym(library, "ncclGetVersion");
  if (get_version) get_version(&version);
  dlclose(library);
  return version;
}

host_log host_log_of(host_logger logger) {
  if (logger && rccl_version(logger) >= FIRST_RCCL_WITH_ERRORS) {
    return (host_log){.logger = logger, .error_level = 1, .info_level = 4};
  }
  return (host_log){.logger = logger ? logger : discard, .error_level = 2, .info_level = 3};
}
