// What the user is told: failures, and what became of the calls.
#ifndef SHOAL_MPI_REPORT_H
#define SHOAL_MPI_REPORT_H

#include <mpi.h>
#include <stdbool.h>

#include "loader.h"

// What becomes of a call. All but the first two send it to the MPI's own routine.
typedef enum {
  OFFLOADED,
  OFFLOADED_ON_GPU,
  USER_OPERATION,
  OTHER_OPERATION,
  DERIVED_TYPE,
  OTHER_TYPE,
  INTERCOMMUNICATOR,
  EMPTY_OR_INVALID,
  TURNED_OFF,
  NOT_SELECTED,
  TOO_SMALL,
  ONE_RANK,
  FAST_NETWORK,
  LITTLE_USED,
  NOT_JOINED,
  OUTCOMES,
} outcome;

// Counting starts only if a log level is set.
void report_start(void);
bool report_is_counting(void);
void report_count(outcome what);
// Logs the counts and clears them. The rank is negative in a process that has no MPI_COMM_WORLD.
void report_counts(int world_rank);

void report_warning(const char* consequence, const shoal_error* cause);
// Calls the communicator's error handler, and returns the error code.
int report_failure(MPI_Comm comm, const shoal_error* cause);

// Fills in the error, and returns false.
__attribute__((format(printf, 2, 3))) bool fail(shoal_error* error, const char* format, ...);

#endif
