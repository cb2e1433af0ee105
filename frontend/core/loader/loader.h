// Opens the core at a front end's first use, so that a process may load the front end, fork, and go on in the child.
#ifndef SHOAL_LOADER_H
#define SHOAL_LOADER_H

#include "../core.h"

// Returns the process's core: one that is loaded, or else the one beside the calling library. Null after a failure.
__attribute__((visibility("hidden"))) const shoal_core* shoal_load_core(shoal_error* error);

#endif
