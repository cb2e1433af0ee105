// Decides who carries an all-reduce, and has Shoal do it. Only facts that all ranks have enter the decision.
#ifndef SHOAL_MPI_OFFLOAD_H
#define SHOAL_MPI_OFFLOAD_H

#include <mpi.h>

// No MPI error is negative.
enum { LEFT_TO_MPI = -1 };

// Returns MPI_SUCCESS, an error that has been raised, or LEFT_TO_MPI.
int offload_allreduce(const void* send, void* receive, MPI_Count count, MPI_Datatype type, MPI_Op op, MPI_Comm comm);

#endif
