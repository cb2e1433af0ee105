// What a signal handler can do, although it may have interrupted malloc or this library.
#ifndef SHOAL_NCCL_HANDLER_H
#define SHOAL_NCCL_HANDLER_H

#include "comm.h"

// Starts the one thread that takes work from handlers, unless it runs already.
void start_standby(void);

// Reports whether the calling thread is inside a signal handler.
bool in_handler(void);

// Has another thread end a communicator, and waits for that a short while. It allocates nothing, and takes no lock.
ncclResult_t end_from_handler(ncclComm_t comm, ncclResult_t (*end)(ncclComm_t));

#endif
