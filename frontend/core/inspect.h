// What python/shoal/_monitoring.py calls, through ctypes, in a core that another front end has loaded.
#ifndef SHOAL_INSPECT_H
#define SHOAL_INSPECT_H

#include "core.h"

// Each writes JSON about all communicators of the process to a descriptor, which stays open.
int shoal_write_stats(int descriptor, shoal_error* e);
int shoal_write_trace(int descriptor, shoal_error* e);

#endif
