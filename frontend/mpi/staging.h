// Lets a routine for host memory take a call whose buffers may be on a GPU.
#ifndef SHOAL_MPI_STAGING_H
#define SHOAL_MPI_STAGING_H

#include "machine.h"

// One rank's buffers. They are equal in a call that is in place.
typedef struct {
  const void* send;
  void* receive;
  size_t bytes;
  int send_device, receive_device;  // ordinals, or HOST_MEMORY
} buffers;

// Finds the devices, and returns whether there is any.
bool staging_locate(buffers* b);
// Returns host memory with room for the result, followed by a copy of the input. Null after a failure.
void* staging_begin(const buffers* b, shoal_error* error);
// Delivers the result if there is one, and frees that memory.
bool staging_end(const buffers* b, void* staged, bool has_result, shoal_error* error);

#endif
