// The steps in which a communicator's ranks talk through MPI. Each is collective, and ends alike on all ranks.
#ifndef SHOAL_MPI_MEETING_H
#define SHOAL_MPI_MEETING_H

#include "communicator.h"

// Compares the ranks' settings, and shares the facts that decide whether calls are offloaded.
void meeting_introduce(communicator* c);
// Gives the twin a handle or a failure. The device is an ordinal or HOST_MEMORY.
void meeting_join(communicator* c, twin* t, int device);

#endif
