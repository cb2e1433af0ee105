// NCCL for a world of one, where an all-reduce is a copy. It copies at once instead of on the stream,
// so a graph of it does nothing.

#include <string.h>

enum { kSuccess = 0, kInvalidArgument = 4, kFloat32 = 7, kSum = 0 };

static char communicator;

int ncclGetVersion(int* version) {
  *version = 23203;
  return kSuccess;
}

int ncclGetUniqueId(char id[128]) {
  memset(id, 'x', 128);
  return kSuccess;
}

int ncclCommInitRankScalable(void** comm, int ranks, int rank, int ids, const char id[128], const int* config) {
  *comm = &communicator;
  return ranks == 1 && rank == 0 && ids == 1 && id[127] == 'x' && (!config || config[7] == 64) ? kSuccess
                                                                                               : kInvalidArgument;
}

int ncclCommDestroy(void* comm) { return comm == &communicator ? kSuccess : kInvalidArgument; }

int ncclGroupStart(void) { return kSuccess; }

int ncclGroupEnd(void) { return kSuccess; }

int ncclAllReduce(const void* src, void* dst, size_t count, int type, int op, void* comm, void* stream) {
  if (type != kFloat32 || op != kSum || comm != &communicator || !stream) return kInvalidArgument;
  memcpy(dst, src, count * sizeof(float));
  return kSuccess;
}
