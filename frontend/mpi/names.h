// What the program calls a communicator and its ranks, for Shoal's errors, status and traces.
#ifndef SHOAL_MPI_NAMES_H
#define SHOAL_MPI_NAMES_H

#include "communicator.h"

// Leaves the name empty for MPI_COMM_WORLD, which needs none.
void names_of_communicator(const communicator* c, char name[MPI_MAX_OBJECT_NAME]);
// Returns the ranks' numbers in MPI_COMM_WORLD, for the caller to free, or null unless all have one.
int* names_of_ranks(const communicator* c);

#endif
