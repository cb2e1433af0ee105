// The calling thread's group, which holds back calls and jobs until its outermost end.
#ifndef SHOAL_NCCL_GROUP_H
#define SHOAL_NCCL_GROUP_H

#include "job.h"

extern _Thread_local int group_depth;

// Inside a group, keeps an error for its end to return again. Every function that can be grouped returns through it.
ncclResult_t note_in_group(ncclResult_t result);

// Adds a checked call to the group, with copies of its per-rank counts.
ncclResult_t add_call(ncclComm_t comm, const shoal_call* call);

// Takes over a job. Outside a group, launches it.
ncclResult_t submit_job(job* j);
// The same for one without arguments.
ncclResult_t submit_plain_job(ncclComm_t comm, ncclResult_t (*run)(job*), int kind);

// For functions that make a group of their own.
void start_group(void);
ncclResult_t end_group(void);

#endif
