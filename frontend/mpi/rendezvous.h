// The steps in which a communicator's ranks talk through MPI. Each is collective, and ends alike on all ranks.
#ifndef SHOAL_MPI_RENDEZVOUS_H
#define SHOAL_MPI_RENDEZVOUS_H

#include "communicator.h"

// Compares the ranks' settings, and shares the facts that decide whether calls are offloaded.
void rendezvous_introduce(communicator* c);
// Gives the shadow a handle or a failure. The device is an ordinal or HOST_MEMORY.
void rendezvous_join(communicator* c, shadow* sh, int device);

#endif
