// Work that waits for other ranks or for the GPU, and so gets a thread: in a group, one rank must not hold up another.
#ifndef SHOAL_NCCL_JOB_H
#define SHOAL_NCCL_JOB_H

#include "comm.h"

typedef struct job job;

// Starts a larger struct from malloc, which holds the arguments.
struct job {
  ncclResult_t (*run)(job*);
  ncclComm_t comm;   // whose jobs keep their order, and which says whether the caller waits
  ncclComm_t child;  // what it makes, or null; for a join, the communicator itself
  enum {
    ORDINARY,
    FINALIZING,  // runs even if its group fails
    FREEING,     // that too; the caller always waits, and it does not count among the communicator's jobs
  } kind;
  shoal_wait wait;  // which an abort of either communicator cancels
  job* next;
};

// These take over a list of jobs. The first returns ncclInProgress if it has left some running.
ncclResult_t launch_jobs(job* first);
// Runs only those that end communicators.
void drop_jobs(job* first, ncclResult_t reason);

// Ends the job that is running, and those to come.
void cancel_jobs(ncclComm_t comm);

#endif
