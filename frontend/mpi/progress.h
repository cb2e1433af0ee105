// Keeps the MPI's pending traffic moving while Shoal waits: a peer may need it to, before it makes the call.
#ifndef SHOAL_MPI_PROGRESS_H
#define SHOAL_MPI_PROGRESS_H

#include <mpi.h>

#include "loader.h"

typedef struct {
  shoal_wait wait;  // for the core's functions, between progress_begin and progress_end
  MPI_Request request;
} progress;

void progress_begin(progress* p);
void progress_end(progress* p);

#endif
