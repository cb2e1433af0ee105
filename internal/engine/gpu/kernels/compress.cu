// The kernel of the compressed collectives.
#include "compress.cuh"

static_assert(sizeof(CompressArgs) == SHOAL_COMPRESS_ARGS, "compress.cuh and compress.go differ");

KERNEL(compress, CompressArgs, args) {
  SHARED(CompressState, state);
  run_compressed(args, state);
}
