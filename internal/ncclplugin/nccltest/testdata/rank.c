// One of two ranks that share a GPU in the real NCCL: rank LIBNCCL RANK PIPE BYTES...
// It makes an all-reduce of each size, and checks the sums. It needs no headers of CUDA or NCCL.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
  char bytes[128];
} unique_id;

#define CALL(library, name, types, ...)                              \
  do {                                                               \
    int(*function) types = library ? dlsym(library, #name) : NULL;   \
    int result = function ? function(__VA_ARGS__) : -1;              \
    if (result) return printf(#name " failed with %d\n", result), 1; \
  } while (0)

int main(int argc, char** argv) {
  enum { INT32 = 2, SUM = 0 };
  setvbuf(stdout, NULL, _IONBF, 0);  // the log must survive a kill
  int rank = atoi(argv[2]);
  void *nccl = dlopen(argv[1], RTLD_NOW), *cuda = dlopen("libcuda.so.1", RTLD_NOW), *context, *comm;
  if (!nccl || !cuda) return printf("%s\n", dlerror()), 1;
  CALL(cuda, cuInit, (unsigned), 0);
  CALL(cuda, cuDevicePrimaryCtxRetain, (void**, int), &context, 0);
  CALL(cuda, cuCtxSetCurrent, (void*), context);

  unique_id id;
  if (rank == 0) CALL(nccl, ncclGetUniqueId, (unique_id*), &id);
  FILE* pipe = fopen(argv[3], rank == 0 ? "w" : "r");
  if (!pipe || (rank == 0 ? fwrite(&id, sizeof id, 1, pipe) : fread(&id, sizeof id, 1, pipe)) != 1) return 1;
  fclose(pipe);
  CALL(nccl, ncclCommInitRank, (void**, int, unique_id, int), &comm, 2, id, rank);

  for (int i = 4; i < argc; i++) {
    size_t bytes = atol(argv[i]);
    uintptr_t buffer;
    int* values = malloc(bytes);
    for (int at = 0; at < bytes / 4; at++) values[at] = (rank + 1) * (at + i);
    CALL(cuda, cuMemAlloc_v2, (uintptr_t*, size_t), &buffer, bytes);
    CALL(cuda, cuMemcpyHtoD_v2, (uintptr_t, void*, size_t), buffer, values, bytes);
    CALL(nccl, ncclAllReduce, (uintptr_t, uintptr_t, size_t, int, int, void*, void*), buffer, buffer, bytes / 4, INT32,
         SUM, comm, NULL);
    CALL(cuda, cuMemcpyDtoH_v2, (void*, uintptr_t, size_t), values, buffer, bytes);
    for (int at = 0; at < bytes / 4; at++) {
      if (values[at] != 3 * (at + i)) return printf("the sum of %zu bytes has %d at %d\n", bytes, values[at], at), 1;
    }
    free(values);
  }
  CALL(nccl, ncclCommDestroy, (void*), comm);
  return 0;
}
