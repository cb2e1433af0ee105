#include "extras.h"

#include <dlfcn.h>

#include "report.h"

const shoal_for_mpi* extras_load(shoal_error* error) {
  static const shoal_for_mpi* _Atomic extras;
  if (extras || !shoal_load_core(error)) return extras;
  extras = dlsym(dlopen("libshoal-core.so", RTLD_NOW | RTLD_NOLOAD), "shoal_mpi_functions");
  if (!extras) fail(error, "libshoal-core.so is from another version of Shoal; take all its libraries from one build");
  return extras;
}
