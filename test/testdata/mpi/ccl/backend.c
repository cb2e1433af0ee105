// Makes the calls of MPICH's NCCL and RCCL back end, in its order, with the types and operations that it offloads.
#include <stdint.h>

#include "../cuda.h"

#ifdef __HIP_PLATFORM_AMD__
#include <rccl/rccl.h>
#else
#include <nccl.h>
#endif

#define NCCL(call) CHECK((call) == ncclSuccess, "%s", ncclGetLastError(NULL))

int rank, ranks;

typedef struct {
  ncclComm_t comm;
  void* stream;
} backend;

static backend start(void) {
  backend b;
  ncclUniqueId id;
  if (rank == 0) NCCL(ncclGetUniqueId(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  CUDA(cudaStreamCreate, (void**), &b.stream);
  NCCL(ncclCommInitRank(&b.comm, ranks, id, rank));
  return b;
}

static void reduce(backend b, const void* send, void* receive, size_t count, ncclDataType_t type, ncclRedOp_t op) {
  CUDA(cudaSetDevice, (int), 0);
  NCCL(ncclAllReduce(send, receive, count, type, op, b.comm, b.stream));
  CUDA(cudaStreamSynchronize, (void*), b.stream);
}

static void stop(backend b) {
  CUDA(cudaStreamSynchronize, (void*), b.stream);
  NCCL(ncclCommDestroy(b.comm));
  CUDA(cudaStreamDestroy, (void*), b.stream);
}

static int input(int of_rank, int i) { return 1 + (of_rank * of_rank + i) % 4; }

static int result(ncclRedOp_t op, int i) {
  int total = input(0, i);
  for (int r = 1; r < ranks; r++) {
    int x = input(r, i);
    total = op == ncclSum ? total + x : op == ncclProd ? total * x : (op == ncclMax) == (x > total) ? x : total;
  }
  return total;
}

// Stores a small positive number as an element, and returns the element's size.
static size_t store(ncclDataType_t type, void* elements, int i, int value) {
  int exponent = 31 - __builtin_clz(value);
  switch (type) {
    case ncclFloat16:
      return ((uint16_t*)elements)[i] = ((exponent + 14) << 10) + (value << (10 - exponent)), 2;
    case ncclFloat32:
      return ((float*)elements)[i] = value, 4;
    case ncclFloat64:
      return ((double*)elements)[i] = value, 8;
    case ncclInt32:
    case ncclUint32:
      return ((int32_t*)elements)[i] = value, 4;
    case ncclInt64:
    case ncclUint64:
      return ((int64_t*)elements)[i] = value, 8;
    default:
      return ((int8_t*)elements)[i] = value, 1;
  }
}

enum { COUNT = 100, BYTES = 8 * COUNT };

static void check(backend b, void* send, void* receive, ncclDataType_t type, ncclRedOp_t op) {
  _Alignas(8) char mine[BYTES], want[BYTES], got[BYTES];
  size_t bytes = 0;
  for (int i = 0; i < COUNT; i++) store(type, mine, i, input(rank, i)), bytes += store(type, want, i, result(op, i));
  device_copy(send, mine, bytes);
  reduce(b, send, receive, COUNT, type, op);
  device_copy(got, receive, bytes);
  CHECK(memcmp(got, want, bytes) == 0, "type %d, operation %d", type, op);
}

int main(void) {
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  void *in = device_alloc(BYTES), *out = device_alloc(BYTES);
  // MPICH keeps a communicator and a stream for each MPI communicator, until that is freed.
  backend world = start(), copy = start();
  for (ncclDataType_t type = ncclInt8; type <= ncclFloat64; type++) {
    for (ncclRedOp_t op = ncclSum; op <= ncclMin; op++) {
      check(world, in, out, type, op);
      check(copy, in, in, type, op);
    }
  }
  stop(copy);
  check(world, in, in, ncclInt32, ncclSum);
  stop(world);
  MPI_Finalize();
  printf("rank %d is right\n", rank);
  return 0;
}
