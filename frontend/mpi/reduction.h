// MPI's types and operations, in Shoal's terms.
#ifndef SHOAL_MPI_REDUCTION_H
#define SHOAL_MPI_REDUCTION_H

#include "report.h"

enum { REDUCTION_MOST_BYTES = 16 };

typedef struct {
  int type, op;  // Shoal's
  int bytes;     // in one of MPI's elements
  int parts;     // how many of Shoal's elements that is
} reduction;

// Returns OFFLOADED, or why Shoal has no such reduction.
outcome reduction_translate(MPI_Datatype type, MPI_Op op, reduction* result);

#endif
