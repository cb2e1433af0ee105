// The loader, for extension modules. They lie in a cache, and so cannot find the core beside themselves.
#include <string.h>

#include "loader.h"

// The version is that of the header which the module was compiled with.
__attribute__((visibility("default"))) const shoal_core* shoal_python_load_core(int version, shoal_error* error) {
  if (version == SHOAL_CORE_VERSION) return shoal_load_core(error);
  strcpy(error->message,
         "libshoal-python.so is from another version of Shoal; install it again, or run make in its checkout");
  return NULL;
}
