#include "staging.h"

#include <stdlib.h>
#include <string.h>

#include "extras.h"
#include "report.h"

bool staging_locate(buffers* b) {
  b->receive_device = machine_locate(b->receive);
  b->send_device = b->send == b->receive ? b->receive_device : machine_locate(b->send);
  return b->send_device != HOST_MEMORY || b->receive_device != HOST_MEMORY;
}

static bool copy(int device, bool to_device, void* to, const void* from, size_t bytes, shoal_error* error) {
  if (device == HOST_MEMORY) {
    memcpy(to, from, bytes);
    return true;
  }
  const shoal_for_mpi* extras = extras_load(error);
  return extras && extras->copy(device, to_device, to, from, bytes, error) == SHOAL_OK;
}

void* staging_begin(const buffers* b, shoal_error* error) {
  char* staged = malloc(2 * b->bytes);
  if (!staged) {
    fail(error, "there is no host memory for a copy of %zu bytes on the GPU", b->bytes);
  } else if (!copy(b->send_device, false, staged + b->bytes, b->send, b->bytes, error)) {
    free(staged);
    return NULL;
  }
  return staged;
}

bool staging_end(const buffers* b, void* staged, bool has_result, shoal_error* error) {
  bool ok = !has_result || copy(b->receive_device, true, b->receive, staged, b->bytes, error);
  free(staged);
  return ok;
}
