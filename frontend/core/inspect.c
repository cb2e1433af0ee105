#include "inspect.h"

#include "entry.h"

__typeof__(shoal_write_stats) shoal_go_write_stats, shoal_go_write_trace;

int shoal_write_stats(int descriptor, shoal_error* e) { SHOAL_ENTER(shoal_go_write_stats(descriptor, e)) }

int shoal_write_trace(int descriptor, shoal_error* e) { SHOAL_ENTER(shoal_go_write_trace(descriptor, e)) }
