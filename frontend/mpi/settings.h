// MPICH's control variables, which choose the offload under any MPI.
#ifndef SHOAL_MPI_SETTINGS_H
#define SHOAL_MPI_SETTINGS_H

#include "extras.h"
#include "report.h"

typedef enum { WHERE_IT_WINS, ALWAYS, NEVER, BY_FILE } policy;

typedef struct {
  policy policy;
  uint64_t digest;              // of the file
  const shoal_for_mpi* extras;  // set if there is one
  bool valid;
  shoal_error error;
} settings;

// Reads them at the first call.
const settings* settings_get(void);

// These bracket a call in which MPICH reads its variables, so that it sees no request for its own offload.
// It would hang on one in calls that only some ranks can offload, and recurse without end on one in the file.
void settings_hide(void);
void settings_restore(void);

#endif
