#ifndef SHOAL_MPI_EXTRAS_H
#define SHOAL_MPI_EXTRAS_H

#include "../core/for_mpi.h"

// Loads the core, and returns the functions that it has for MPI alone. Null after a failure.
const shoal_for_mpi* extras_load(shoal_error* error);

#endif
